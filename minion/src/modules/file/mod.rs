//! `file.*`: operations on local files.

mod changes;
mod edits;
mod queries;
