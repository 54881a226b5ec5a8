; Follows `threads.ll` in an exported library, where `c/pool.c` defines these.
@__tvm_bn_pthread_create = external hidden global ptr
@__tvm_bn_sem_init = external hidden global ptr
@__tvm_bn_sem_post = external hidden global ptr
@__tvm_bn_sem_wait = external hidden global ptr
