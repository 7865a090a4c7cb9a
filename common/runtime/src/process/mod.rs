//! Runs child processes. Each leads its own process group, so that its descendants can be killed
//! with it.
//!
//! | To | Use |
//! | --- | --- |
//! | run a program to its end and have its output | [`Capture`], or [`run_blocking`] |
//! | talk to a running program | [`Child`] |
//! | stream a program's output on a thread | [`BlockingChild`] |

mod blocking;
mod capture;
mod child;
mod exit;
mod search_path;
mod session;
mod terminal;

pub use blocking::BlockingChild;
pub use capture::{Capture, CaptureError, Limits, Output, leave_commands_running, run_blocking};
pub use child::{Child, Isolation, reaper};
pub use exit::{StderrTail, describe_exit};
pub use search_path::{SYSTEM_PATH, is_program, which};
pub use session::{Identity, Session};
