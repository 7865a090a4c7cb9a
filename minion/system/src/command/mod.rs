//! Runs programs and command lines, with the arguments and returns of `cmd.*`.

mod invocation;
mod words;

pub use invocation::remote::{Exit, ProcessSpec, Program, RemoteCommand};
pub use invocation::system_command::SystemCommand;
pub use invocation::{
    CommandOutput, Invocation, Stderr, TOO_MUCH_OUTPUT, ValueFn, output_of, return_format,
};

pub(crate) use invocation::user;

pub use words::split as split_words;
