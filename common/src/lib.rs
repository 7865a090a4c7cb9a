//! Code shared by Brine's master and minion.

pub mod accounts;
pub mod arguments;
pub mod cli;
pub mod clock;
pub mod config;
pub mod control;
pub mod data;
pub mod function;
pub mod git_login;
pub mod key_file;
pub mod live;
pub mod locked;
pub mod logging;
pub mod output;
pub mod panics;
pub mod pillar;
pub mod python;
pub mod python_regex;
pub mod render;
pub mod service;
pub mod spelling;
pub mod stored;
pub mod target;
pub mod template;
pub mod terminal;
pub mod transport;
pub mod tree;
pub mod url;
pub mod yaml;

/// Brine's version.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
