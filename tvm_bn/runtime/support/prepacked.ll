; Generated from prepacked.c by .ci/generate-ir. Do not edit.
@tvm_bn_prepacked = external global [0 x i8], align 1
@is_filled = internal unnamed_addr global i32 0, align 4
define weak ptr @tvm_bn_prepacked_start() local_unnamed_addr #0 {
  ret ptr @tvm_bn_prepacked
}
define weak i32 @tvm_bn_must_prepack(i64 noundef %0) local_unnamed_addr #0 {
  %2 = load atomic i32, ptr @is_filled acquire, align 4
  %3 = icmp eq i32 %2, 0
  br i1 %3, label %4, label %6
4:
  %5 = tail call i32 @madvise(ptr noundef nonnull @tvm_bn_prepacked, i64 noundef %0, i32 noundef 14) #2
  br label %6
6:
  %7 = phi i32 [ 1, %4 ], [ 0, %1 ]
  ret i32 %7
}
declare i32 @madvise(ptr noundef, i64 noundef, i32 noundef) local_unnamed_addr #1
define weak i32 @tvm_bn_end_prepacking() local_unnamed_addr #0 {
  store atomic i32 1, ptr @is_filled release, align 4
  ret i32 0
}
attributes #0 = { nounwind optsize uwtable }
attributes #1 = { nounwind optsize }
attributes #2 = { nounwind optsize }
!0 = !{i32 1, !"wchar_size", i32 4}
!1 = !{i32 8, !"PIC Level", i32 2}
!2 = !{i32 7, !"uwtable", i32 2}
