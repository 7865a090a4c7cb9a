//! The file server: a master's, or the local `file_roots`.

mod cache;
mod listing;
mod remote_tree;
mod server;

pub(crate) use server::FileServer;
