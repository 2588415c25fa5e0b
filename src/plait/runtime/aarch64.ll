; What pool.ll needs of an AArch64 processor.

declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.isb(i32)
declare void @llvm.aarch64.set.fpcr(i64)

define internal i64 @float_mode() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @write_float_mode(i64 %mode) {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}

; YIELD does nothing on most cores, while ISB pauses for some tens of cycles.
define internal void @relax() {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
