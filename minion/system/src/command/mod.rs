//! Runs programs and command lines, with the arguments and returns of `cmd.*`.

mod child;
mod invocation;
mod search_path;
mod words;

pub use child::leave_commands_running;
pub use invocation::remote::{Exit, ProcessSpec, Program, RemoteCommand};
pub use invocation::system_command::SystemCommand;
pub use invocation::{CommandOutput, Invocation, Stderr, ValueFn, output_of, return_format};

pub(crate) use invocation::user;
pub use search_path::which;
pub use words::split as split_words;
