//! Support code for all of Brine's programs: settings, logging, storage, IPC, child processes,
//! YAML, arguments and output.

pub mod accounts;
pub mod arguments;
pub mod cli;
pub mod clock;
pub mod config;
pub mod daemon;
pub mod database;
pub mod function;
pub mod git_login;
pub mod ipc;
pub mod key_file;
pub mod keyed_semaphore;
pub mod locked;
pub mod logging;
pub mod output;
pub mod panics;
pub mod process;
pub mod python;
pub mod reloadable;
pub mod reserve;
pub mod secrets;
pub mod spelling;
pub mod storage;
pub mod table;
pub mod terminal;
pub mod text;
pub mod url;
pub mod worker;
pub mod writes;
pub mod yaml;

/// Brine's version.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
