//! The layers of a connection, from frames up to packets.

pub mod envelope;
pub mod packet;
pub mod sign_on;
pub mod zmtp;
