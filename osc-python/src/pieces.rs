//! A transfer's list, from three arguments that are each an integer or an array of them.

use osc_core::Piece;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::errors::{bad_argument, exception};

const NAMES: [&str; 3] = ["local_offsets", "remote_offsets", "sizes"];

enum Column {
    Same(i64),
    Each(Vec<i64>),
}

impl Column {
    fn of(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        if let Some(column) = Self::of_plain(object) {
            return Ok(column);
        }
        let plain = object.py().import("osc_rma._lists")?.call_method1("plain", (object, name))?;
        Self::of_plain(&plain)
            .ok_or_else(|| bad_argument(format_args!("{name} does not fit in 64 bits")))
    }

    /// An `int`, or an array of `int64` in one dimension.
    fn of_plain(object: &Bound<'_, PyAny>) -> Option<Self> {
        if object.is_exact_instance_of::<PyInt>() {
            return object.extract().ok().map(Self::Same);
        }
        let is_plain = |it: &PyBuffer<i64>| {
            it.dimensions() == 1 && matches!(it.format().to_bytes(), b"l" | b"q")
        };
        PyBuffer::get(object).ok().filter(is_plain)?.to_vec(object.py()).ok().map(Self::Each)
    }

    fn values(&self) -> &[i64] {
        match self {
            Self::Same(value) => std::slice::from_ref(value),
            Self::Each(values) => values,
        }
    }

    #[inline]
    fn at(&self, place: usize) -> usize {
        match self {
            Self::Same(value) => *value as usize,
            Self::Each(values) => values[place] as usize,
        }
    }
}

pub fn of(
    arguments: [&Bound<'_, PyAny>; 3],
) -> PyResult<impl Iterator<Item = Piece> + Send + use<>> {
    let [local, remote, sizes] = [0, 1, 2].map(|at| Column::of(arguments[at], NAMES[at]));
    let (columns, mut first) = ([local?, remote?, sizes?], None);
    for (column, name) in columns.iter().zip(NAMES) {
        if let Some((place, value)) =
            column.values().iter().enumerate().find(|(_, value)| **value < 0)
        {
            return Err(exception(
                "RangeError",
                format_args!("{name} has {value} at place {place}"),
            ));
        }
        if let Column::Each(values) = column
            && let (other, count) = *first.get_or_insert((name, values.len()))
            && count != values.len()
        {
            return Err(bad_argument(format_args!(
                "{other} has {count} entries, but {name} {}",
                values.len()
            )));
        }
    }
    let [local, remote, sizes] = columns;
    let piece = move |place| Piece {
        local: local.at(place),
        remote: remote.at(place),
        len: sizes.at(place),
    };
    Ok((0..first.map_or(1, |(_, count)| count)).map(piece))
}
