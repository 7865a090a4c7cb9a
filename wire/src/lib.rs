//! Brine's wire formats: names, chunks, messages, encrypted envelopes and the sign-on handshake.
//! This crate does no I/O and reads no clock.
//!
//! A connection carries [`zmtp`] frames. After the [`sign_on`], each frame is an [`envelope`].
//! Envelopes are reassembled into a [`packet`], whose body is a message.

pub mod codec;
#[cfg(test)]
mod fuzz;
pub mod limits;
pub mod link;
pub mod minion;
pub mod peer;
pub mod types;
pub mod value;

pub use minion::messages::{Admission, MasterIdentity, MinionClaim, Probe, ToMaster, ToMinion};
pub use types::call::{Argument, Call};
pub use types::chunk::{
    Chunk, ChunkError, ChunkHash, ChunkRef, Chunker, Record, RecordError, SealedChunk,
};
pub use types::ids::{BootstrapId, Destination, Epoch, Generation, InstanceId, StoreId, random};
pub use types::keys::{KeyPair, PublicKey};
pub use types::manifest::{Manifest, ManifestHash, ScopeVersion};
pub use types::names::{
    ClusterId, MemberId, MinionId, NameError, PlanName, ResourceType, Scope, check_id,
};
