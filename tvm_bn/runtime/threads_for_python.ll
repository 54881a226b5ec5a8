; Follows `threads.ll` in the code that `native.py` loads.

; The loader fills these. Linked by name, they would tie a library saved under glibc 2.34 or later to such systems.
@__tvm_bn_pthread_create = global ptr null
@__tvm_bn_sem_init = global ptr null
@__tvm_bn_sem_post = global ptr null
@__tvm_bn_sem_wait = global ptr null

@kind = private constant [13 x i8] c"RuntimeError\00"
@message = private constant [23 x i8] c"a parallel task failed\00"

declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

; `new_thread_pool(threads, spins)`, in TVM's calling convention. Gives the address of `launch`.
; No launch may be under way, and any earlier workers are forgotten: call it once, and again in a forked child.
define i32 @__tvm_ffi_new_thread_pool(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %threads.at = getelementptr { i64, i64 }, ptr %arguments, i32 0, i32 1
  %spins.at = getelementptr { i64, i64 }, ptr %arguments, i32 1, i32 1
  %threads = load i64, ptr %threads.at
  %spins = load i64, ptr %spins.at
  call void @tvm_bn_pool1_forget()
  call void @tvm_bn_pool1_resize(i64 %threads, i64 %spins)
  store { i32, i32, i64 } { i32 1, i32 0, i64 ptrtoint (ptr @launch to i64) }, ptr %result
  ret i32 0
}

define internal i32 @launch(ptr %function, ptr %closure, i32 %requested) nounwind {
start:
  %status = call i32 @tvm_bn_pool1_run(ptr %function, ptr %closure, i32 %requested)
  switch i32 %status, label %failure [ i32 0, label %success ]
failure:
  ; The task's own error stays with the thread that ran it.
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @kind, ptr @message)
  ret i32 -1
success:
  ret i32 0
}
