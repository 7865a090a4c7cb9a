//! The fixed limits of the protocol. Configurable limits are defined with their settings.

/// The longest id, or name of a type, in bytes.
pub const NAME_BYTES: usize = 255;

/// The largest resource, set of minion grains or event, in bytes once encoded.
pub const RECORD_BYTES: usize = 1 << 20;

/// The deepest nesting of maps and lists in any value. The outermost counts as one.
pub const DEPTH: usize = 64;

/// The largest message in a session, and the largest chunk once unpacked.
pub const MESSAGE_BYTES: usize = 8 << 20;

/// The largest frame or message from a peer that has not been admitted.
pub const UNAUTHENTICATED_BYTES: usize = 4 << 10;

/// The most types, present or removed, that a master keeps for one minion.
pub const TYPES_PER_MINION: usize = 1000;

/// The most chunks in one scope, so that its manifest fits in one message.
pub const CHUNKS_PER_SCOPE: usize = 150_000;
