//! The file server: a master's, the local `file_roots`, or for an agent its managing minion's.

mod agent_tree;
mod cache;
mod listing;
mod remote_tree;
mod server;

pub(crate) use server::FileServer;
