//! Streams records from files, commands and rosters, in constant memory.

pub(crate) mod command;
pub(crate) mod error;
pub(crate) mod file;
pub(crate) mod json;
pub(crate) mod open_writers;
pub(crate) mod records;
pub(crate) mod roster;
pub(crate) mod row;
pub(crate) mod table;
pub(crate) mod text;
