; A NumPy memory handler (NEP 49) that keeps a bounded number of freed blocks for reuse.
;
; NumPy allocates and frees with the GIL held, and nothing here calls Python. So the list needs no
; lock, and neither the garbage collector nor a fork can find it half changed.

; A block is known by the address of its data. The 16 bytes before that hold:
%Header = type { ptr, i64 }  ; the address to free, the capacity

@idle = internal global [$IDLE_BLOCKS x ptr] zeroinitializer  ; the oldest first
@idle_count = internal global i64 0
@idle_bytes = internal global i64 0
@blocks_made = internal global i64 0
@handler_capsule = external global ptr
@idle_allowance = external global i64  ; bytes; more are kept only for two blocks of the size last freed

declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare ptr @memmove(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare i32 @posix_memalign(ptr, i64, i64)

; Makes the pool NumPy's allocator in the current context, and returns the one before.
define ptr @use_pool() {
  %handler = load ptr, ptr @handler_capsule
  %replaced = call ptr @PyDataMem_SetHandler(ptr %handler)
  ret ptr %replaced
}

; Takes the newest block that is at most a quarter too large: it is the likeliest to be in the cache.
define ptr @pool_malloc(ptr %context, i64 %bytes) {
entry:
  %idle = load i64, ptr @idle_count
  %small = icmp ult i64 %bytes, $POOLED_BYTES
  %count = select i1 %small, i64 0, i64 %idle
  %tolerated = lshr i64 %bytes, 2
  br label %search

search:
  %left = phi i64 [ %count, %entry ], [ %i, %try ]
  %none = icmp eq i64 %left, 0
  br i1 %none, label %make, label %try

try:
  %i = sub i64 %left, 1
  %candidate.at = getelementptr ptr, ptr @idle, i64 %i
  %candidate = load ptr, ptr %candidate.at
  %capacity.at = getelementptr %Header, ptr %candidate, i64 -1, i32 1
  %capacity = load i64, ptr %capacity.at
  %spare = sub i64 %capacity, %bytes  ; wraps if the block is too small
  %fits = icmp ule i64 %spare, %tolerated
  br i1 %fits, label %reuse, label %search

reuse:
  %reused = call ptr @remove_idle(i64 %i)
  ret ptr %reused

make:
  %block = call ptr @new_block(i64 %bytes)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %retry, label %made

retry:
  call void @shrink_to(i64 -1)
  %second = call ptr @new_block(i64 %bytes)
  ret ptr %second

made:
  ret ptr %block
}

define void @pool_free(ptr %context, ptr %block, i64 %bytes) {
entry:
  %nothing = icmp eq ptr %block, null
  br i1 %nothing, label %done, label %weigh

weigh:
  %capacity.at = getelementptr %Header, ptr %block, i64 -1, i32 1
  %capacity = load i64, ptr %capacity.at
  %allowance = load i64, ptr @idle_allowance
  %twice = shl i64 %capacity, 1
  %wanted = call i64 @llvm.umax.i64(i64 %allowance, i64 %twice)
  %limit = call i64 @llvm.umin.i64(i64 %wanted, i64 $IDLE_BYTES)
  %room = sub i64 %limit, %capacity
  %too.large = icmp slt i64 %room, 0
  %too.small = icmp ult i64 %capacity, $POOLED_BYTES  ; it would push out a block that is dear to make
  %unwanted = or i1 %too.large, %too.small
  br i1 %unwanted, label %drop, label %keep

drop:
  call void @delete_block(ptr %block)
  br label %done

keep:
  call void @shrink_to(i64 %room)
  %count = load i64, ptr @idle_count
  %total = load i64, ptr @idle_bytes
  %end = getelementptr ptr, ptr @idle, i64 %count
  %new.count = add i64 %count, 1
  %new.total = add i64 %total, %capacity
  store ptr %block, ptr %end
  store i64 %new.count, ptr @idle_count
  store i64 %new.total, ptr @idle_bytes
  br label %done

done:
  ret void
}

; For ndarray.resize. NumPy may call this one without the GIL, so it leaves the list alone.
define ptr @pool_realloc(ptr %context, ptr %old, i64 %bytes) {
entry:
  %new = call ptr @new_block(i64 %bytes)
  %no.old = icmp eq ptr %old, null
  %no.new = icmp eq ptr %new, null
  %no.move = or i1 %no.old, %no.new
  br i1 %no.move, label %done, label %move

move:
  %capacity.at = getelementptr %Header, ptr %old, i64 -1, i32 1
  %capacity = load i64, ptr %capacity.at
  %common = call i64 @llvm.umin.i64(i64 %capacity, i64 %bytes)
  call ptr @memmove(ptr %new, ptr %old, i64 %common)
  call void @delete_block(ptr %old)
  br label %done

done:
  ret ptr %new
}

; Reached only by a finaliser that runs while the handler is set. It too is called without the GIL.
define ptr @pool_calloc(ptr %context, i64 %count, i64 %size) {
entry:
  %bytes = call i64 @llvm.umul.fix.sat.i64(i64 %count, i64 %size, i32 0)
  %block = call ptr @new_block(i64 %bytes)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %clear

clear:
  call ptr @memset(ptr %block, i32 0, i64 %bytes)
  br label %done

done:
  ret ptr %block
}

; Frees the oldest blocks until the list has a free place and at most `limit` bytes, or is empty.
define internal void @shrink_to(i64 %limit) {
entry:
  br label %loop

loop:
  %count = load i64, ptr @idle_count
  %total = load i64, ptr @idle_bytes
  %full = icmp eq i64 %count, $IDLE_BLOCKS
  %heavy = icmp sgt i64 %total, %limit
  %some = icmp ne i64 %count, 0
  %over = or i1 %full, %heavy
  %evict = and i1 %over, %some
  br i1 %evict, label %body, label %done

body:
  %oldest = call ptr @remove_idle(i64 0)
  call void @delete_block(ptr %oldest)
  br label %loop

done:
  ret void
}

define internal ptr @remove_idle(i64 %i) {
  %gap = getelementptr ptr, ptr @idle, i64 %i
  %block = load ptr, ptr %gap
  %capacity.at = getelementptr %Header, ptr %block, i64 -1, i32 1
  %capacity = load i64, ptr %capacity.at
  %count = load i64, ptr @idle_count
  %total = load i64, ptr @idle_bytes
  %new.count = sub i64 %count, 1
  %new.total = sub i64 %total, %capacity
  store i64 %new.count, ptr @idle_count
  store i64 %new.total, ptr @idle_bytes
  %rest = getelementptr ptr, ptr %gap, i64 1
  %rest.count = sub i64 %new.count, %i
  %rest.bytes = shl i64 %rest.count, 3
  call ptr @memmove(ptr %gap, ptr %rest, i64 %rest.bytes)
  ret ptr %block
}

; A load waits for an earlier store whose address has the same low 12 bits, which happens all the time
; if an output starts just past an input, modulo 4096. So large blocks start, in turn, 4096, 3072, 2048
; and 1024 bytes past a page boundary, while NumPy's and PyTorch's start within 64 bytes of one.
define internal ptr @new_block(i64 %bytes) {
entry:
  %start.at = alloca ptr
  %impossible = icmp uge i64 %bytes, $IMPOSSIBLE_BYTES
  br i1 %impossible, label %fail, label %allocate

allocate:
  %turn = atomicrmw add ptr @blocks_made, i64 3072 monotonic
  %quarter = and i64 %turn, 3072
  %is.zero = icmp eq i64 %quarter, 0
  %stagger = select i1 %is.zero, i64 4096, i64 %quarter
  %large = icmp uge i64 %bytes, $STAGGERED_BYTES
  %huge = icmp uge i64 %bytes, $HUGE_BYTES
  %offset = select i1 %large, i64 %stagger, i64 64
  %page = select i1 %large, i64 4096, i64 64
  %alignment = select i1 %huge, i64 $HUGE_PAGE_BYTES, i64 %page
  %total = add i64 %bytes, %offset
  %error = call i32 @posix_memalign(ptr %start.at, i64 %alignment, i64 %total)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %fail, label %allocated

allocated:
  %start = load ptr, ptr %start.at
  br i1 %huge, label %advise, label %label

advise:
  call i32 @madvise(ptr %start, i64 %total, i32 $HUGE_PAGE_ADVICE)
  br label %label

label:
  %block = getelementptr i8, ptr %start, i64 %offset
  %address.at = getelementptr %Header, ptr %block, i64 -1, i32 0
  %capacity.at = getelementptr %Header, ptr %block, i64 -1, i32 1
  store ptr %start, ptr %address.at
  store i64 %bytes, ptr %capacity.at
  ret ptr %block

fail:
  ret ptr null
}

define internal void @delete_block(ptr %block) {
  %address.at = getelementptr %Header, ptr %block, i64 -1, i32 0
  %address = load ptr, ptr %address.at
  call void @free(ptr %address)
  ret void
}
