; The launcher: one Python builtin that runs any plan, from the tables that launch.py lays out.
; It is compiled together with team.ll and memory.ll.

%Plan = type {
  i64,  ; 0 inputs
  i64,  ; 1 outputs
  ptr,  ; 2 an %Array for each output
  i64,  ; 3 launches
  ptr,  ; 4 a %Launch for each
  i64,  ; 5 the most buffers that one launch has
  i64,  ; 6 the bytes of scratch that temporaries take; workspace follows them
  i64   ; 7 the elements of all outputs and temporaries
}
%Array = type { i64, ptr, i64, ptr, ptr }   ; bytes (or more), dtype, rank, shape, strides (null: C order)
%Launch = type { ptr, ptr, ptr, i64, ptr }  ; kernel, workspace_bytes, sizes, buffers, a %Place for each
%Place = type { i64, i64, i64 }             ; a base (inputs, outputs, scratch), bytes into it, bytes to clear

@observer = external global ptr  ; observe.py's; null unless a profile is open

@ndarray = external global i8
@int_type = external global i8
@byte_dtype = external global i8
@type_error = external global i8
@wrong_count = private constant [37 x i8] c"wrong number of inputs for this plan\00"

declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i64 @PyArray_Size(ptr)
declare ptr @PyDataMem_SetHandler(ptr)
declare void @PyErr_SetString(ptr, ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umul.fix.sat.i64(i64, i64, i32)

; A METH_FASTCALL function. `self` is a tuple that starts with the address of a %Plan.
define ptr @launch(ptr %self, ptr %arguments, i64 %given) {
entry:
  %team = alloca %Team
  %address = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %plan = call ptr @PyLong_AsVoidPtr(ptr %address)
  %inputs = load i64, ptr %plan
  %counted = icmp eq i64 %given, %inputs
  br i1 %counted, label %prepare, label %refuse

refuse:
  call void @PyErr_SetString(ptr @type_error, ptr @wrong_count)
  ret ptr null

prepare:
  %outputs.at = getelementptr %Plan, ptr %plan, i32 0, i32 1
  %outputs = load i64, ptr %outputs.at
  %arrays = add i64 %inputs, %outputs
  %base.count = add i64 %arrays, 1
  %bases = alloca ptr, i64 %base.count
  %output.bases = getelementptr ptr, ptr %bases, i64 %inputs
  %scratch.base = getelementptr ptr, ptr %bases, i64 %arrays
  %input.elements = call i64 @read_inputs(ptr %arguments, i64 %inputs, ptr %bases)
  %results = call ptr @new_outputs(ptr %plan, i64 %outputs, ptr %output.bases)
  %no.results = icmp eq ptr %results, null
  br i1 %no.results, label %fail, label %weigh

weigh:
  %own.elements.at = getelementptr %Plan, ptr %plan, i32 0, i32 7
  %own.elements = load i64, ptr %own.elements.at
  %elements = add i64 %input.elements, %own.elements
  %tiny = icmp ule i64 %elements, $TINY_ELEMENTS
  br i1 %tiny, label %measure, label %count

count:
  %settled = call i1 @count_workers()
  br i1 %settled, label %measure, label %fail

measure:
  %workers = load atomic i64, ptr @workers monotonic, align 8
  %workers.at = getelementptr %Team, ptr %team, i32 0, i32 1
  %state.at = getelementptr %Team, ptr %team, i32 0, i32 2
  %raised.at = getelementptr %Team, ptr %team, i32 0, i32 3
  store ptr @run, ptr %team
  store i64 %workers, ptr %workers.at
  store ptr null, ptr %state.at
  store i64 0, ptr %raised.at
  %temporary.bytes.at = getelementptr %Plan, ptr %plan, i32 0, i32 6
  %temporary.bytes = load i64, ptr %temporary.bytes.at
  %workspace.bytes = call i64 @largest_workspace(ptr %plan, i64 %workers)
  %scratch.bytes = add i64 %temporary.bytes, %workspace.bytes
  %small = icmp ult i64 %scratch.bytes, $POOLED_BYTES
  br i1 %small, label %on.stack, label %on.heap

on.stack:
  %stack = alloca i8, i64 %scratch.bytes, align 64
  br label %begin

on.heap:  ; As an array, scratch is seen by tracemalloc, and a lack of memory is a MemoryError.
  %shape = alloca i64
  store i64 %scratch.bytes, ptr %shape
  %array = call ptr @new_array(i64 %scratch.bytes, ptr @byte_dtype, i64 1, ptr %shape, ptr null)
  %no.array = icmp eq ptr %array, null
  br i1 %no.array, label %fail, label %allocated

allocated:
  %heap.at = getelementptr i8, ptr %array, i64 $DATA_OFFSET
  %heap = load ptr, ptr %heap.at
  br label %begin

begin:
  %scratch = phi ptr [ %stack, %on.stack ], [ %heap, %allocated ]
  %owner = phi ptr [ null, %on.stack ], [ %array, %allocated ]
  store ptr %scratch, ptr %scratch.base
  %workspace = getelementptr i8, ptr %scratch, i64 %temporary.bytes
  br i1 %tiny, label %compute, label %release

release:  ; Once for the whole plan: taking the GIL back from a busy thread takes milliseconds.
  call void @release_gil(ptr %team)
  br label %compute

compute:
  call void @call_kernels(ptr %plan, ptr %bases, ptr %workspace, ptr %team)
  %state = load ptr, ptr %state.at
  %held = icmp eq ptr %state, null
  br i1 %held, label %finish, label %retake

retake:
  call void @retake_gil(ptr %state)
  br label %finish

finish:
  call void @Py_DecRef(ptr %owner)
  %raised = load i64, ptr %raised.at
  %well = icmp eq i64 %raised, 0
  br i1 %well, label %succeed, label %fail

succeed:
  ret ptr %results

fail:
  call void @Py_DecRef(ptr %results)
  ret ptr null
}

; Notes each input's data pointer, and returns how many elements they have. An int is a bare address.
define internal i64 @read_inputs(ptr %arguments, i64 %count, ptr %bases) {
entry:
  br label %loop

loop:
  %i = phi i64 [ 0, %entry ], [ %next, %note ]
  %elements = phi i64 [ 0, %entry ], [ %more, %note ]
  %end = icmp eq i64 %i, %count
  br i1 %end, label %done, label %body

body:
  %array.at = getelementptr ptr, ptr %arguments, i64 %i
  %array = load ptr, ptr %array.at
  %type.at = getelementptr i8, ptr %array, i64 $TYPE_OFFSET
  %type = load ptr, ptr %type.at
  %bare = icmp eq ptr %type, @int_type
  br i1 %bare, label %from.int, label %from.array

from.int:
  %address = call ptr @PyLong_AsVoidPtr(ptr %array)
  br label %note

from.array:
  %data.at = getelementptr i8, ptr %array, i64 $DATA_OFFSET
  %data = load ptr, ptr %data.at
  %own = call i64 @PyArray_Size(ptr %array)
  br label %note

note:
  %pointer = phi ptr [ %address, %from.int ], [ %data, %from.array ]
  %size = phi i64 [ $TINY_ELEMENTS, %from.int ], [ %own, %from.array ]
  %base = getelementptr ptr, ptr %bases, i64 %i
  store ptr %pointer, ptr %base
  %more = add i64 %elements, %size
  %next = add i64 %i, 1
  br label %loop

done:
  ret i64 %elements
}

; Returns the tuple of outputs and notes their data pointers, or returns null with an exception set.
define internal ptr @new_outputs(ptr %plan, i64 %count, ptr %bases) {
entry:
  %table.at = getelementptr %Plan, ptr %plan, i32 0, i32 2
  %table = load ptr, ptr %table.at
  %results = call ptr @PyTuple_New(i64 %count)
  %no.results = icmp eq ptr %results, null
  br i1 %no.results, label %fail, label %loop

loop:
  %i = phi i64 [ 0, %entry ], [ %next, %keep ]
  %end = icmp eq i64 %i, %count
  br i1 %end, label %done, label %body

body:
  %bytes.at = getelementptr %Array, ptr %table, i64 %i, i32 0
  %dtype.at = getelementptr %Array, ptr %table, i64 %i, i32 1
  %rank.at = getelementptr %Array, ptr %table, i64 %i, i32 2
  %shape.at = getelementptr %Array, ptr %table, i64 %i, i32 3
  %strides.at = getelementptr %Array, ptr %table, i64 %i, i32 4
  %bytes = load i64, ptr %bytes.at
  %dtype = load ptr, ptr %dtype.at
  %rank = load i64, ptr %rank.at
  %shape = load ptr, ptr %shape.at
  %strides = load ptr, ptr %strides.at
  %array = call ptr @new_array(i64 %bytes, ptr %dtype, i64 %rank, ptr %shape, ptr %strides)
  %no.array = icmp eq ptr %array, null
  br i1 %no.array, label %fail, label %keep

keep:
  call i32 @PyTuple_SetItem(ptr %results, i64 %i, ptr %array)
  %data.at = getelementptr i8, ptr %array, i64 $DATA_OFFSET
  %data = load ptr, ptr %data.at
  %base = getelementptr ptr, ptr %bases, i64 %i
  store ptr %data, ptr %base
  %next = add i64 %i, 1
  br label %loop

done:
  ret ptr %results

fail:
  call void @Py_DecRef(ptr %results)
  ret ptr null
}

; An array that owns its data. A large one remembers memory.ll as its allocator (NEP 49).
define internal ptr @new_array(i64 %bytes, ptr %dtype, i64 %rank, ptr %shape, ptr %strides) {
entry:
  %small = icmp ult i64 %bytes, $POOLED_BYTES
  br i1 %small, label %allocate, label %switch

switch:
  %handler = load ptr, ptr @handler_capsule
  %replaced = call ptr @PyDataMem_SetHandler(ptr %handler)
  %failed = icmp eq ptr %replaced, null
  br i1 %failed, label %fail, label %allocate

allocate:
  %usual = phi ptr [ null, %entry ], [ %replaced, %switch ]
  %ndim = trunc i64 %rank to i32
  call void @Py_IncRef(ptr %dtype)  ; The array takes this reference.
  %array = call ptr @PyArray_NewFromDescr(
    ptr @ndarray, ptr %dtype, i32 %ndim, ptr %shape, ptr %strides, ptr null, i32 0, ptr null)
  br i1 %small, label %done, label %restore

restore:
  %ours = call ptr @PyDataMem_SetHandler(ptr %usual)
  call void @Py_DecRef(ptr %ours)
  call void @Py_DecRef(ptr %usual)
  br label %done

done:
  ret ptr %array

fail:
  ret ptr null
}

define internal i64 @largest_workspace(ptr %plan, i64 %workers) {
entry:
  %count.at = getelementptr %Plan, ptr %plan, i32 0, i32 3
  %table.at = getelementptr %Plan, ptr %plan, i32 0, i32 4
  %count = load i64, ptr %count.at
  %table = load ptr, ptr %table.at
  br label %loop

loop:
  %i = phi i64 [ 0, %entry ], [ %next, %body ]
  %largest = phi i64 [ 0, %entry ], [ %larger, %body ]
  %end = icmp eq i64 %i, %count
  br i1 %end, label %done, label %body

body:
  %function.at = getelementptr %Launch, ptr %table, i64 %i, i32 1
  %sizes.at = getelementptr %Launch, ptr %table, i64 %i, i32 2
  %function = load ptr, ptr %function.at
  %sizes = load ptr, ptr %sizes.at
  %bytes = call i64 %function(ptr %sizes, i64 %workers)
  %larger = call i64 @llvm.umax.i64(i64 %largest, i64 %bytes)
  %next = add i64 %i, 1
  br label %loop

done:  ; An absurd size stays absurd, without overflowing when the temporaries are added.
  %bounded = call i64 @llvm.umin.i64(i64 %largest, i64 $IMPOSSIBLE_BYTES)
  ret i64 %bounded
}

define internal void @call_kernels(ptr %plan, ptr %bases, ptr %workspace, ptr %team) {
entry:
  %count.at = getelementptr %Plan, ptr %plan, i32 0, i32 3
  %table.at = getelementptr %Plan, ptr %plan, i32 0, i32 4
  %widest.at = getelementptr %Plan, ptr %plan, i32 0, i32 5
  %count = load i64, ptr %count.at
  %table = load ptr, ptr %table.at
  %widest = load i64, ptr %widest.at
  %buffers = alloca ptr, i64 %widest
  br label %launches

launches:
  %i = phi i64 [ 0, %entry ], [ %next.i, %call ]
  %end = icmp eq i64 %i, %count
  br i1 %end, label %done, label %launch

launch:
  %kernel.at = getelementptr %Launch, ptr %table, i64 %i, i32 0
  %sizes.at = getelementptr %Launch, ptr %table, i64 %i, i32 2
  %width.at = getelementptr %Launch, ptr %table, i64 %i, i32 3
  %places.at = getelementptr %Launch, ptr %table, i64 %i, i32 4
  %width = load i64, ptr %width.at
  %places = load ptr, ptr %places.at
  br label %gather

gather:
  %j = phi i64 [ 0, %launch ], [ %next.j, %place ], [ %next.j, %clear ]
  %gathered = icmp eq i64 %j, %width
  br i1 %gathered, label %call, label %place

place:
  %which.at = getelementptr %Place, ptr %places, i64 %j, i32 0
  %offset.at = getelementptr %Place, ptr %places, i64 %j, i32 1
  %which = load i64, ptr %which.at
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr ptr, ptr %bases, i64 %which
  %base = load ptr, ptr %base.at
  %buffer = getelementptr i8, ptr %base, i64 %offset
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %j
  store ptr %buffer, ptr %buffer.at
  %next.j = add i64 %j, 1
  %cleared.at = getelementptr %Place, ptr %places, i64 %j, i32 2
  %cleared = load i64, ptr %cleared.at
  %kept = icmp eq i64 %cleared, 0
  br i1 %kept, label %gather, label %clear

clear:
  call void @llvm.memset.p0.i64(ptr %buffer, i8 0, i64 %cleared, i1 false)
  br label %gather

call:
  %kernel = load ptr, ptr %kernel.at
  %sizes = load ptr, ptr %sizes.at
  call void @call_kernel(ptr %kernel, ptr %buffers, ptr %sizes, ptr %workspace, ptr %team)
  %next.i = add i64 %i, 1
  br label %launches

done:
  ret void
}

define internal void @call_kernel(ptr %kernel, ptr %buffers, ptr %sizes, ptr %workspace, ptr %team) {
entry:
  %observer = load atomic ptr, ptr @observer monotonic, align 8
  %unobserved = icmp eq ptr %observer, null
  br i1 %unobserved, label %plain, label %observed

plain:
  call void %kernel(ptr %buffers, ptr %sizes, ptr %workspace, ptr %team)
  ret void

observed:
  call void %observer(ptr %kernel, ptr %buffers, ptr %sizes, ptr %workspace, ptr %team)
  ret void
}
