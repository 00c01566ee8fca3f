//! The functions of libraries that are loaded at run time.

/// Declares a table of C functions that return the `Status` in scope unless they say
/// otherwise. Each has one name per library that offers the table, and `find` takes the column.
macro_rules! functions {
    (@returns) => { Status };
    (@returns $type:ty) => { $type };
    (
        $(#[$doc:meta])*
        $visibility:vis struct $table:ident {
            $($field:ident($($argument:ty),*) $(-> $returns:ty)? = $($symbol:literal)|+;)*
        }
    ) => {
        $(#[$doc])*
        $visibility struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> functions!(@returns $($returns)?),)*
        }

        impl $table {
            pub fn find(
                library: &libloading::os::unix::Library,
                column: usize,
            ) -> Result<Self, libloading::Error> {
                // SAFETY: each type is that of the declaration in the library's header, and the
                // library is never unloaded.
                unsafe { Ok(Self { $($field: *library.get([$($symbol),+][column].as_bytes())?,)* }) }
            }
        }
    };
}

pub(super) use functions;
