//! Session encryption: ChaCha20-Poly1305 under the keys from the sign-on.
//!
//! The nonce is an implicit counter, so an envelope that is replayed, dropped, reordered or altered
//! fails to open. A message is split into envelopes of at most 64 KiB, so that a slow link still
//! shows activity during a large one.

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit, Nonce, Tag};

const PIECE_BYTES: usize = 64 << 10;
const TAG_BYTES: usize = 16;

/// The largest envelope: the payload, one byte for its kind, and the authentication tag.
pub const MAX_BYTES: usize = PIECE_BYTES + 1 + TAG_BYTES;

const LAST: u8 = 0;
const MORE: u8 = 1;
const HEARTBEAT: u8 = 2;

/// A fatal error in a session's incoming stream.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum EnvelopeError {
    #[error("an envelope was altered, replayed or out of order")]
    Forged,
    #[error("a message exceeded the limit of {0} bytes")]
    TooLarge(usize),
}

/// The key and nonce counter for one direction.
struct CipherState {
    cipher: ChaCha20Poly1305,
    count: u64,
}

impl CipherState {
    fn new(key: [u8; 32]) -> Self {
        Self { cipher: ChaCha20Poly1305::new(&key.into()), count: 0 }
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = Nonce::default();
        nonce[4..].copy_from_slice(&self.count.to_le_bytes());
        self.count = self.count.checked_add(1).expect("no session lasts 2^64 envelopes");
        nonce
    }
}

/// Encrypts outgoing messages. Envelopes must be sent in the order in which they were made.
pub struct Sealer(CipherState);

impl Sealer {
    pub(crate) fn new(key: [u8; 32]) -> Self {
        Self(CipherState::new(key))
    }

    pub fn seal(&mut self, message: &[u8]) -> Vec<Vec<u8>> {
        let last = message.len().saturating_sub(1) / PIECE_BYTES * PIECE_BYTES;
        let (before, last) = message.split_at(last);
        let pieces = before.chunks(PIECE_BYTES).map(|piece| (piece, MORE)).chain([(last, LAST)]);
        pieces.map(|(piece, kind)| self.envelope(piece, kind)).collect()
    }

    /// Makes an empty keepalive envelope.
    pub fn heartbeat(&mut self) -> Vec<u8> {
        self.envelope(&[], HEARTBEAT)
    }

    fn envelope(&mut self, piece: &[u8], kind: u8) -> Vec<u8> {
        let mut envelope = Vec::with_capacity(piece.len() + 1 + TAG_BYTES);
        envelope.extend_from_slice(piece);
        envelope.push(kind);
        let nonce = self.0.next_nonce();
        let sealed =
            self.0.cipher.encrypt_inout_detached(&nonce, &[], envelope.as_mut_slice().into());
        envelope.extend_from_slice(&sealed.expect("a piece is far below the cipher's limit"));
        envelope
    }
}

/// Decrypts and reassembles incoming messages. After an error the session must end.
pub struct Opener {
    state: CipherState,
    message: Vec<u8>,
}

impl Opener {
    pub(crate) fn new(key: [u8; 32]) -> Self {
        Self { state: CipherState::new(key), message: Vec::new() }
    }

    /// Decrypts an envelope. Returns a message if the envelope completes one.
    pub fn open(
        &mut self,
        mut envelope: Vec<u8>,
        limit: usize,
    ) -> Result<Option<Vec<u8>>, EnvelopeError> {
        let (sealed, tag) =
            envelope.split_last_chunk_mut::<TAG_BYTES>().ok_or(EnvelopeError::Forged)?;
        let nonce = self.state.next_nonce();
        self.state
            .cipher
            .decrypt_inout_detached(&nonce, &[], sealed.into(), &Tag::from(*tag))
            .map_err(|_| EnvelopeError::Forged)?;
        envelope.truncate(envelope.len() - TAG_BYTES);
        let kind = envelope.pop();
        if self.message.len() + envelope.len() > limit {
            return Err(EnvelopeError::TooLarge(limit));
        }
        match kind {
            Some(HEARTBEAT) => return Ok(None),
            Some(LAST) if self.message.is_empty() => return Ok(Some(envelope)),
            Some(LAST | MORE) => self.message.extend_from_slice(&envelope),
            _ => return Err(EnvelopeError::Forged),
        }
        Ok((kind == Some(LAST)).then(|| std::mem::take(&mut self.message)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Sealer, Opener) {
        (Sealer::new([1; 32]), Opener::new([1; 32]))
    }

    #[test]
    fn a_message_of_any_size_arrives_whole() {
        let (mut sealer, mut opener) = pair();
        for len in [0, 1, PIECE_BYTES, PIECE_BYTES + 1, 3 * PIECE_BYTES] {
            let message: Vec<u8> = (0..len).map(|n| (n % 251) as u8).collect();
            assert_eq!(opener.open(sealer.heartbeat(), len), Ok(None));
            let envelopes = sealer.seal(&message);
            assert!(envelopes.iter().all(|envelope| envelope.len() <= MAX_BYTES));
            let opened: Vec<_> =
                envelopes.into_iter().flat_map(|e| opener.open(e, len).unwrap()).collect();
            assert_eq!(opened, [message]);
        }
    }

    #[test]
    fn a_replayed_skipped_or_altered_envelope_does_not_open() {
        let (mut sealer, mut opener) = pair();
        let (first, second) = (sealer.seal(b"one").remove(0), sealer.seal(b"two").remove(0));
        assert_eq!(opener.open(first.clone(), 9), Ok(Some(b"one".to_vec())));
        assert_eq!(opener.open(first.clone(), 9), Err(EnvelopeError::Forged));
        assert_eq!(pair().1.open(second, 9), Err(EnvelopeError::Forged));
        for at in 0..first.len() {
            let mut altered = first.clone();
            altered[at] ^= 1;
            assert_eq!(pair().1.open(altered, 9), Err(EnvelopeError::Forged));
        }
    }

    #[test]
    fn an_endless_message_stops_at_the_limit() {
        let (mut sealer, mut opener) = pair();
        let limit = 2 * PIECE_BYTES;
        let outcomes: Vec<_> =
            (0..3).map(|_| opener.open(sealer.envelope(&[0; PIECE_BYTES], MORE), limit)).collect();
        assert_eq!(outcomes, [Ok(None), Ok(None), Err(EnvelopeError::TooLarge(limit))]);
    }
}
