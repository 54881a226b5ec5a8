; The thread pool behind `TVMBackendParallelLaunch`. It is LLVM IR so that building it needs no C compiler.
; It calls the C library through four pointers, which `threads_for_python.ll` or `threads_for_c.ll` declares.
; `native.py` adds `@pause`, which is an instruction of each architecture's own.
;
; A launch is one task for each thread. Its caller offers tasks to the workers that are free, runs the others, and takes
; back any offer that is still unopened by then. It waits only for tasks that are running, so any number of threads may
; launch at once, and a worker that is slow to wake, or missing, costs nothing but its help.

; Its state, the semaphore on which it sleeps, and padding to a pair of cache lines. The state is one of:
;   0 not yet created     1 spinning     2 asleep     job: offered a task of that job     job + 1: running it
%Worker = type { i64, [15 x i64] }
; TVM's `TVMParallelGroupEnv`, the function, its closure, whether a task failed, and each worker's task number.
%Job = type { { ptr, i32 }, ptr, ptr, i32, ptr }

@threads = internal global i32 1
@spins = internal global i64 0
; The first is unused: thread 0 is the caller.
@workers = internal global [1024 x %Worker] zeroinitializer, align 128

declare i32 @sched_yield()
declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

; Launches that are under way keep the number that they started with.
define weak hidden void @tvm_bn_pool1_resize(i64 %threads, i64 %spins) nounwind {
  %possible = call i64 @llvm.smin.i64(i64 %threads, i64 1024)
  %granted = trunc i64 %possible to i32
  store atomic i64 %spins, ptr @spins monotonic, align 8
  store atomic i32 %granted, ptr @threads monotonic, align 4
  ret void
}

define weak hidden i32 @tvm_bn_pool1_size() nounwind {
  %threads = load atomic i32, ptr @threads monotonic, align 4
  ret i32 %threads
}

; For a forked child, which inherits no workers, and whose siblings need the cores.
define weak hidden void @tvm_bn_pool1_forget() nounwind {
  call void @llvm.memset.p0.i64(ptr @workers, i8 0, i64 131072, i1 false)
  store i32 1, ptr @threads
  ret void
}

; Schedules never ask for a number of tasks, nor for a barrier.
define weak hidden i32 @tvm_bn_pool1_run(ptr %function, ptr %closure, i32 %requested) nounwind {
start:
  %threads = load atomic i32, ptr @threads monotonic, align 4
  %job = alloca %Job
  %numbers = alloca i32, i32 %threads
  %with.threads = insertvalue %Job zeroinitializer, i32 %threads, 0, 1
  %with.function = insertvalue %Job %with.threads, ptr %function, 1
  %with.closure = insertvalue %Job %with.function, ptr %closure, 2
  %whole = insertvalue %Job %with.closure, ptr %numbers, 4
  store %Job %whole, ptr %job
  %last = sub i32 %threads, 1
  br label %round

; Tasks `first` to `highest` are left. A lone caller gives task n to worker n, whose cache may still hold its data.
round:
  %first = phi i32 [ 0, %start ], [ %next, %own ]
  %left = phi i32 [ %last, %start ], [ %highest, %own ]
  br label %offering
offering:
  %worker = phi i32 [ %last, %round ], [ %worker.next, %offer ]
  %highest = phi i32 [ %left, %round ], [ %highest.next, %offer ]
  %has.worker = icmp sgt i32 %worker, 0
  %has.spare = icmp sgt i32 %highest, %first
  %may.offer = and i1 %has.worker, %has.spare
  br i1 %may.offer, label %offer, label %own
offer:
  %placed = call i32 @offer(ptr %job, ptr %numbers, i32 %worker, i32 %highest)
  %highest.next = sub i32 %highest, %placed
  %worker.next = sub i32 %worker, 1
  br label %offering
own:
  call void @run(ptr %job, i32 %first)
  %next = add i32 %first, 1
  %more = icmp sle i32 %next, %highest
  br i1 %more, label %round, label %collecting

collecting:
  %helper = phi i32 [ 1, %own ], [ %helper.next, %collect ]
  %has.helper = icmp slt i32 %helper, %threads
  br i1 %has.helper, label %collect, label %finish
collect:
  call void @collect(ptr %job, i32 %helper)
  %helper.next = add i32 %helper, 1
  br label %collecting

finish:
  %failed.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %status = load i32, ptr %failed.at
  ret i32 %status
}

; Gives 1 if worker `n` was free for the task, or else 0.
define internal i32 @offer(ptr %job, ptr %numbers, i32 %n, i32 %task) nounwind {
start:
  %thread = alloca i64
  %worker = getelementptr %Worker, ptr @workers, i32 %n
  %semaphore = getelementptr %Worker, ptr %worker, i32 0, i32 1
  br label %look
look:
  %state = load atomic i64, ptr %worker acquire, align 8
  %is.free = icmp ule i64 %state, 2
  br i1 %is.free, label %claim, label %busy
claim:
  %number.at = getelementptr i32, ptr %numbers, i32 %n
  store i32 %task, ptr %number.at
  %offered = ptrtoint ptr %job to i64
  %swap = cmpxchg ptr %worker, i64 %state, i64 %offered acq_rel monotonic
  %claimed = extractvalue { i64, i1 } %swap, 1
  br i1 %claimed, label %rouse, label %look
rouse:
  switch i64 %state, label %placed [ i64 0, label %create
                                     i64 2, label %wake ]
create:
  %argument = inttoptr i32 %n to ptr
  %sem_init = load ptr, ptr @__tvm_bn_sem_init
  %pthread_create = load ptr, ptr @__tvm_bn_pthread_create
  call i32 %sem_init(ptr %semaphore, i32 0, i32 0)
  call i32 %pthread_create(ptr %thread, ptr null, ptr @work, ptr %argument)
  br label %placed
wake:
  %sem_post = load ptr, ptr @__tvm_bn_sem_post
  call i32 %sem_post(ptr %semaphore)
  br label %placed
placed:
  ret i32 1
busy:
  ret i32 0
}

; Returns once worker `n` holds no task of the job.
define internal void @collect(ptr %job, i32 %n) nounwind {
start:
  %worker = getelementptr %Worker, ptr @workers, i32 %n
  %offered = ptrtoint ptr %job to i64
  br label %look
look:
  %spun = phi i64 [ 0, %start ], [ %spun.next, %wait ], [ 0, %take.back ]
  %state = load atomic i64, ptr %worker acquire, align 8
  %progress = sub i64 %state, %offered
  switch i64 %progress, label %done [ i64 0, label %take.back
                                      i64 1, label %wait ]
wait:
  call void @linger(i64 %spun)
  %spun.next = add i64 %spun, 1
  br label %look
take.back:
  %swap = cmpxchg ptr %worker, i64 %offered, i64 1 acq_rel monotonic
  %taken = extractvalue { i64, i1 } %swap, 1
  br i1 %taken, label %run, label %look
run:
  call void @run_offered(ptr %job, i32 %n)
  br label %done
done:
  ret void
}

; The life of a worker: run what is offered, spin for a while, and then sleep.
define internal ptr @work(ptr %argument) nounwind {
start:
  %n = ptrtoint ptr %argument to i32
  %worker = getelementptr %Worker, ptr @workers, i32 %n
  %semaphore = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %spins = load atomic i64, ptr @spins monotonic, align 8
  br label %look
look:
  %spun = phi i64 [ 0, %start ], [ 0, %open ], [ 0, %run ], [ %spun.next, %spin ], [ 0, %tire ], [ 0, %sleep ]
  %state = load atomic i64, ptr %worker monotonic, align 8
  %is.offer = icmp ugt i64 %state, 2
  br i1 %is.offer, label %open, label %idle
open:
  %running = add i64 %state, 1
  %opening = cmpxchg ptr %worker, i64 %state, i64 %running acquire monotonic
  %opened = extractvalue { i64, i1 } %opening, 1
  br i1 %opened, label %run, label %look
run:
  %job = inttoptr i64 %state to ptr
  call void @run_offered(ptr %job, i32 %n)
  store atomic i64 1, ptr %worker release, align 8
  br label %look
idle:
  %is.keen = icmp slt i64 %spun, %spins
  br i1 %is.keen, label %spin, label %tire
spin:
  call void @linger(i64 %spun)
  %spun.next = add i64 %spun, 1
  br label %look
tire:
  %tiring = cmpxchg ptr %worker, i64 1, i64 2 acq_rel monotonic
  %is.asleep = extractvalue { i64, i1 } %tiring, 1
  br i1 %is.asleep, label %sleep, label %look
sleep:
  %sem_wait = load ptr, ptr @__tvm_bn_sem_wait
  %status = call i32 %sem_wait(ptr %semaphore)
  %was.signal = icmp ne i32 %status, 0
  br i1 %was.signal, label %sleep, label %look
}

; One turn of a wait. A system call can take as long as a small layer, so only a long wait offers the core to others.
define internal void @linger(i64 %spun) nounwind {
start:
  %is.short = icmp ult i64 %spun, 1024
  br i1 %is.short, label %keep, label %give
keep:
  call void @pause()
  ret void
give:
  call i32 @sched_yield()
  ret void
}

; Run the task that was offered to worker `n`.
define internal void @run_offered(ptr %job, i32 %n) nounwind {
  %numbers.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %numbers = load ptr, ptr %numbers.at
  %number.at = getelementptr i32, ptr %numbers, i32 %n
  %task = load i32, ptr %number.at
  call void @run(ptr %job, i32 %task)
  ret void
}

define internal void @run(ptr %job, i32 %task) nounwind {
start:
  %function.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %closure.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %function = load ptr, ptr %function.at
  %closure = load ptr, ptr %closure.at
  %status = call i32 %function(i32 %task, ptr %job, ptr %closure)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %failure, label %done
failure:
  %failed.at = getelementptr %Job, ptr %job, i32 0, i32 3
  store atomic i32 %status, ptr %failed.at monotonic, align 4
  br label %done
done:
  ret void
}
