//! Runs programs and command lines, with the arguments and returns of `cmd.*`.

mod environment;
mod invocation;
mod words;

pub use environment::Environment;
pub use invocation::chroot::Chroot;
pub use invocation::output::{CommandOutput, ValueFn, return_format};
pub use invocation::remote::{Exit, ProcessSpec, Program, RemoteCommand};
pub use invocation::system_command::SystemCommand;
pub use invocation::{Invocation, Stderr, TOO_MUCH_OUTPUT, output_of};

pub(crate) use invocation::user;

pub use words::split as split_words;
