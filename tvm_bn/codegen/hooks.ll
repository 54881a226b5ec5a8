; Linked into all code for a CPU. TVM's loaders fill these variables with what `runtime/native.py` has registered.

; The pointer through which parallel loops are launched. Registering our thread pool under a name of our own leaves the
; process's other TVM modules with TVM's.
@__tvm_bn_parallel_launch = global ptr null
@__TVMBackendParallelLaunch = alias ptr, ptr @__tvm_bn_parallel_launch

; The thread on which Python handles signals.
@__tvm_bn_main_thread = global ptr null
@tvm_bn_last_tick = internal global i64 0

declare i32 @clock_gettime(i32, ptr)
declare ptr @pthread_self()
declare i32 @TVMFFIEnvCheckSignals()

; Runs Python's signal handlers, and gives nonzero if one raised. That needs the GIL, which a busy thread yields only
; after 5 ms, so it happens once in a tick of 2^26 ns.
define linkonce_odr i32 @tvm_bn_handle_signals() nounwind noinline {
start:
  %now = alloca { i64, i64 }
  %thread = call ptr @pthread_self()
  %main = load ptr, ptr @__tvm_bn_main_thread
  %is.main = icmp eq ptr %thread, %main
  br i1 %is.main, label %look, label %skip
look:
  call i32 @clock_gettime(i32 1, ptr %now) ; CLOCK_MONOTONIC
  %time = load { i64, i64 }, ptr %now
  %seconds = extractvalue { i64, i64 } %time, 0
  %nanoseconds = extractvalue { i64, i64 } %time, 1
  %whole = shl i64 %seconds, 4
  %part = lshr i64 %nanoseconds, 26
  %tick = or i64 %whole, %part
  %last = load i64, ptr @tvm_bn_last_tick
  %is.due = icmp ne i64 %tick, %last
  br i1 %is.due, label %handle, label %skip
handle:
  store i64 %tick, ptr @tvm_bn_last_tick
  %status = call i32 @TVMFFIEnvCheckSignals()
  ret i32 %status
skip:
  ret i32 0
}

define linkonce_odr i64 @tvm_bn_distance(ptr %from, ptr %to) nounwind alwaysinline {
  %start = ptrtoint ptr %from to i64
  %end = ptrtoint ptr %to to i64
  %distance = sub i64 %end, %start
  ret i64 %distance
}

; The same address. If LLVM knew it for a frame's, it would assume that offsets from it stay within the frame.
define linkonce_odr ptr @tvm_bn_hide_origin(ptr %address) nounwind alwaysinline {
  %same = call ptr asm sideeffect "", "=r,0,~{memory}"(ptr %address)
  ret ptr %same
}
