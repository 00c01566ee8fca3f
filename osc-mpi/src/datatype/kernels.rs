//! The atomic operations on the predefined datatypes that the engine has no type for.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::num::NonZeroU8;
use std::ptr;

use osc_core::raw::{Apply, Kernel};

use super::{OPS, Op};
use crate::host::sys;

/// An element's arithmetic. Replacing and reading need none.
trait Combine {
    /// The bytes that an element spans.
    const SIZE: usize;

    /// # Safety
    ///
    /// Each pointer is to an element, which need not be aligned.
    unsafe fn combine(op: Op, target: *mut u8, operand: *const u8);

    /// # Safety
    ///
    /// As for [`combine`](Self::combine).
    unsafe fn replace(target: *mut u8, operand: *const u8) {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy(operand, target, Self::SIZE) }
    }
}

macro_rules! floats {
    ($($name:ident: $size:literal, $function:ident;)*) => {$(
        struct $name;

        impl Combine for $name {
            const SIZE: usize = $size;

            unsafe fn combine(op: Op, target: *mut u8, operand: *const u8) {
                // SAFETY: the caller's promise.
                unsafe { sys::$function(op, target.cast(), operand.cast()) }
            }
        }
    )*};
}

floats! {
    Half: 2, osc_combine_half;
    LongDouble: 16, osc_combine_long_double;
    LongDoubleComplex: 32, osc_combine_long_double_complex;
    Quad: 16, osc_combine_quad;
    QuadComplex: 32, osc_combine_quad_complex;
}

impl Combine for i128 {
    const SIZE: usize = 16;

    unsafe fn combine(op: Op, target: *mut u8, operand: *const u8) {
        // SAFETY: the caller's promise.
        let [a, b] = [target, operand].map(|it| unsafe { it.cast::<Self>().read_unaligned() });
        let value = match op {
            Op::Sum => a.wrapping_add(b),
            Op::Product => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::BitAnd => a & b,
            Op::BitOr => a | b,
            Op::BitXor => a ^ b,
            Op::And => (a != 0 && b != 0).into(),
            Op::Or => (a != 0 || b != 0).into(),
            Op::Xor => ((a != 0) != (b != 0)).into(),
            _ => a,
        };
        // SAFETY: the caller's promise.
        unsafe { target.cast::<Self>().write_unaligned(value) }
    }
}

/// The bytes of a `long double`, ordered as its values are.
#[derive(Clone, Copy)]
struct LongDoubleBits([u8; 16]);

/// A member of a pair.
trait Ordered: Copy {
    fn is_less(self, other: Self) -> bool;
}

impl<T: Copy + PartialOrd> Ordered for T {
    fn is_less(self, other: Self) -> bool {
        self < other
    }
}

impl Ordered for LongDoubleBits {
    fn is_less(self, other: Self) -> bool {
        let [a, b] = [&self.0, &other.0].map(|bytes| bytes.as_ptr().cast::<c_void>());
        // SAFETY: each pointer is to the bytes of a `long double`.
        unsafe { sys::osc_long_double_is_less(a, b) != 0 }
    }
}

/// A value and its index, laid out as C does, without the padding at the end.
struct Pair<V, I>(PhantomData<(V, I)>);

impl<V: Ordered, I: Ordered> Pair<V, I> {
    const INDEX: usize = size_of::<V>().next_multiple_of(align_of::<I>());

    unsafe fn read(pair: *const u8) -> (V, I) {
        // SAFETY: the caller vouches for a pair.
        unsafe {
            (pair.cast::<V>().read_unaligned(), pair.add(Self::INDEX).cast::<I>().read_unaligned())
        }
    }
}

impl<V: Ordered, I: Ordered> Combine for Pair<V, I> {
    const SIZE: usize = Self::INDEX + size_of::<I>();

    unsafe fn combine(op: Op, target: *mut u8, operand: *const u8) {
        // SAFETY: the caller's promise.
        let ((old, old_index), (new, new_index)) =
            unsafe { (Self::read(target), Self::read(operand)) };
        let (less, greater) = (new.is_less(old), old.is_less(new));
        let (better, worse) = if op == Op::MinLoc { (less, greater) } else { (greater, less) };
        if better || (!worse && new_index.is_less(old_index)) {
            // SAFETY: the caller's promise.
            unsafe { Self::replace(target, operand) }
        }
    }

    /// Leaves alone any gap between the two.
    unsafe fn replace(target: *mut u8, operand: *const u8) {
        // SAFETY: the caller's promise.
        unsafe {
            let (value, index) = Self::read(operand);
            target.cast::<V>().write_unaligned(value);
            target.add(Self::INDEX).cast::<I>().write_unaligned(index);
        }
    }
}

unsafe fn apply<T: Combine, const OP: usize>(target: *mut u8, operand: *const u8, count: usize) {
    for at in (0..count).map(|index| index * T::SIZE) {
        // SAFETY: whoever calls an `Apply` vouches for `count` elements at each pointer it uses.
        unsafe {
            match OPS[OP] {
                Op::NoOp => return,
                Op::Replace => T::replace(target.add(at), operand.add(at)),
                op => T::combine(op, target.add(at), operand.add(at)),
            }
        }
    }
}

/// The size of a type's elements, and its function for each of [`OPS`].
const fn row<T: Combine>() -> (usize, [Apply; OPS.len()]) {
    macro_rules! each {
        ($($op:literal)*) => { [$(apply::<T, $op>),*] };
    }
    (T::SIZE, each!(0 1 2 3 4 5 6 7 8 9 10 11 12 13))
}

macro_rules! rows {
    ($($name:ident: $type:ty,)*) => {
        /// The types that have a row in [`KERNELS`].
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Custom { $($name),* }

        const ROWS: &[(usize, [Apply; OPS.len()])] = &[$(row::<$type>()),*];
    };
}

rows! {
    I128: i128,
    Half: Half,
    LongDouble: LongDouble,
    LongDoubleComplex: LongDoubleComplex,
    Quad: Quad,
    QuadComplex: QuadComplex,
    I16I32: Pair<i16, i32>,
    I32I32: Pair<i32, i32>,
    I64I32: Pair<i64, i32>,
    I64I64: Pair<i64, i64>,
    F32I32: Pair<f32, i32>,
    F64I32: Pair<f64, i32>,
    F32F32: Pair<f32, f32>,
    F64F64: Pair<f64, f64>,
    LongDoubleI32: Pair<LongDoubleBits, i32>,
}

const COUNT: usize = ROWS.len() * OPS.len();
const _: () = assert!(COUNT <= u8::MAX as usize + 1, "a kernel's index is a byte");

/// Every operation on every type. Which of them MPI allows is not decided here.
pub static KERNELS: [Kernel; COUNT] = {
    const fn kernel(index: usize) -> Kernel {
        let ((size, functions), column) = (ROWS[index / OPS.len()], index % OPS.len());
        let size = NonZeroU8::new(size as u8).expect("an element has bytes");
        // SAFETY: `apply` keeps to its elements, takes any bits, and for a no-op touches nothing.
        unsafe {
            let kernel = Kernel::custom(index as u8, size, functions[column]);
            if column == Op::NoOp as usize { kernel.without_operands() } else { kernel }
        }
    }
    let (mut table, mut index) = ([kernel(0); COUNT], 1);
    while index < COUNT {
        table[index] = kernel(index);
        index += 1;
    }
    table
};

impl Custom {
    pub fn kernel(self, op: Op) -> &'static Kernel {
        &KERNELS[self as usize * OPS.len() + op as usize]
    }
}
