//! From the words of a command line to a [`Call`](brine_wire::Call), and from a call to the struct
//! that a function takes.

mod binding;
mod words;

pub use binding::{ArgumentError, Keywords, Rest, bind, bind_named, names};
pub use words::{parse, parse_command_line};
