//! Jinja 3.1 as Salt sets it up: sandboxed, with strict undefined values, and with the tags `do`,
//! `break`, `continue`, `load_*`, `import_*` and `profile`. Values behave as Python's do.
//!
//! `syntax` compiles a source to a [`Template`], which threads may share. `render` runs it on
//! `value`s, with the filters, tests and functions of a [`Dialect`]. Nothing here reads a file: a
//! [`Host`] does. Salt's own filters and the tests of this crate are in `brine_sls::template`.

mod builtins;
mod cycles;
mod differences;
mod error;
mod format;
mod limits;
mod methods;
mod render;
mod syntax;
pub mod text;
mod value;

pub use builtins::{Wrapper, parse_float, parse_whole};
pub use cycles::Heap;
pub use differences::note_difference;
pub use error::Error;
pub use limits::{nested, spend};
pub use methods::is_unsupported_method;
pub use render::{Host, Output, Span, Variables, render};
pub use syntax::{Syntax, Template, Use, UseKind};
pub use text::Text;
pub use value::arguments::{Argument, Arguments, Builtin};
pub use value::caller::Caller;
pub use value::dialect::{Dialect, Table};
pub use value::{Dict, HostObject, List, Result, Value};
