//! Streams records from files, commands and rosters, in constant memory. What cannot be streamed is
//! read by a `converter` process.

pub(crate) mod command;
mod converter;
pub(crate) mod error;
pub(crate) mod expression;
pub(crate) mod file;
mod header;
pub(crate) mod id_field;
pub(crate) mod json;
mod json_lookup;
mod json_path;
pub(crate) mod open_writers;
pub(crate) mod records;
pub(crate) mod roster;
pub(crate) mod row;
mod select_hint;
mod sheet;
pub(crate) mod table;
pub(crate) mod text;
