//! Generated inputs for unit tests. It uses no other crate of Brine, so any of them can use it.

pub mod golden;
mod mutator;
mod samples;

pub use mutator::Mutator;
pub use samples::samples;

/// A [`Mutator`]'s dictionary for the wire: frame flags, lengths and MessagePack markers.
pub const WIRE_DICTIONARY: &[u8] = b"\x01 \x02 \x04 \x06 \xff \x80 \x81 \x90 \x91 \xa0 \xa1a \xc0 \xc1 \xc3 \xc4\x01 \
    \xc7 \xca \xcb\x7f\xf0\0\0\0\0\0\0 \xcf \xd3 \xd9 \xdb\xff\xff\xff\xff \xdd\xff\xff\xff\xff \
    \xdf\xff\xff\xff\xff \xc6\xff\xff\xff\xff \x02\0\0\0\0\0\0\0\x01 \xff\xff\xff\xff\xff\xff\xff\xff";
