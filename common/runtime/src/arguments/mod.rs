//! Parses command-line words into a [`Call`](brine_wire::Call), and binds a call to a function's
//! argument struct.

mod binding;
pub mod compound;
mod words;

pub use binding::{ArgumentError, Keywords, Rest, bind, bind_named, names};
pub use words::{ArgumentFlags, parse};
