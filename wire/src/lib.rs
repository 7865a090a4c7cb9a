//! Brine's wire formats: names, chunks, messages, encrypted envelopes and the sign-on handshake.
//! This crate does no I/O and reads no clock.
//!
//! A connection carries [`zmtp`] frames. After the [`sign_on`], each frame is an [`envelope`].
//! Envelopes are reassembled into a [`packet`], whose body is a message.

pub mod banks;
mod call;
mod chunk;
pub mod cluster;
pub mod codec;
pub mod envelope;
pub mod events;
pub mod files;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod golden;
mod ids;
pub mod jobs;
mod keys;
pub mod limits;
mod manifest;
pub mod mine;
mod minion_link;
mod names;
pub mod packed;
pub mod packet;
pub mod peer_link;
pub mod pillar;
pub mod plans;
pub mod reactions;
pub mod register;
pub mod relay;
pub mod rotation;
pub mod seal;
pub mod shards;
pub mod sign_on;
pub mod value;
pub mod zmtp;

pub use call::{Argument, Call};
pub use chunk::{
    Chunk, ChunkError, ChunkHash, ChunkRef, Chunker, Record, RecordError, SealedChunk,
};
pub use ids::{Epoch, Generation, InstanceId, StoreId, random};
pub use keys::{KeyPair, PublicKey};
pub use manifest::{Manifest, ManifestHash, ScopeVersion};
pub use minion_link::{Admission, MasterIdentity, MinionClaim, Probe, ToMaster, ToMinion};
pub use names::{
    ClusterId, MemberId, MinionId, NameError, PlanName, ResourceType, Scope, check_id,
};
