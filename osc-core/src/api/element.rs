//! The types that windows hold.

use num_complex::Complex;

use crate::memory::kernel::Scalar;

/// A type that a window can hold: one for which any bytes are a value, such as a number, an array
/// of them, or a struct that derives [`bytemuck::Pod`].
pub trait Element: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync> Element for T {}

/// An [`Element`] that has atomic operations: an integer of up to 64 bits, a float, or a
/// [`Complex`] of floats.
pub trait Number: Element + sealed::Sealed {}

pub(crate) mod sealed {
    pub trait Sealed {
        const SCALAR: super::Scalar;
    }
}

macro_rules! numbers {
    ($($type:ty => $scalar:ident),*) => {$(
        impl Number for $type {}

        impl sealed::Sealed for $type {
            const SCALAR: Scalar = Scalar::$scalar;
        }
    )*};
}

numbers!(i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
numbers!(isize => I64, usize => U64, f32 => F32, f64 => F64);
numbers!(Complex<f32> => ComplexF32, Complex<f64> => ComplexF64);

/// What ranks compare to see that they mean the same type: its name, without the modules in it,
/// since the ranks may be different programs, and its size.
pub(super) fn describe<T>() -> String {
    let is_in_name = |c: char| c.is_alphanumeric() || "_{}".contains(c);
    let name = std::any::type_name::<T>().split_inclusive("::");
    let name: String = name
        .map(|part| part.strip_suffix("::").map_or(part, |it| it.trim_end_matches(is_in_name)))
        .collect();
    format!("{name} ({} bytes)", size_of::<T>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_described_without_its_modules() {
        assert_eq!(describe::<[Complex<f32>; 2]>(), "[Complex<f32>; 2] (16 bytes)");
    }
}
