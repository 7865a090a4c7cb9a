//! The sign-on: a Noise XX handshake in three frames, after which both sides hold session keys.
//!
//! ```text
//! caller → "BRINE", port, version, e, trusted keys
//!        ← version, e, ee, s, es, hello     (or 0, the highest version spoken, and perhaps a reason)
//!        → s, se, hello
//! ```
//!
//! The first seven bytes are the Noise prologue, so neither the version nor the kind of port can be
//! changed on the way. The caller sees the other side's key before it reveals its own.
//!
//! The trusted keys are optional: the byte 1, and a digest for each. Release 0.1.0 refuses them.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snow::HandshakeState;

use super::envelope::{Opener, Sealer};
use crate::types::rotation::{KeyDigest, KeyVersion};
use crate::{KeyPair, PublicKey, codec, limits};

const PATTERN: &str = "Noise_XX_25519_ChaChaPoly_BLAKE2s";
const VERSION: u8 = 1;
const REFUSED: u8 = 0;
const NOT_READY: u8 = 1;

/// The length of the prologue and the ephemeral key, which begin the first frame.
const OPENING_BYTES: usize = 7 + 32;
const KEY_LIST: u8 = 1;
const MAX_TRUSTED_KEYS: usize = 100;

/// Which of a master's two ports a sign-on is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Port {
    Minions = 1,
    Peers = 2,
}

/// The handshake payload in which each side identifies itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hello<Who> {
    pub who: Who,
    /// The program's release, for display.
    pub release: String,
    /// The heartbeat interval. Both sides use the caller's value.
    pub heartbeat_ms: u32,
    /// A master's current key. The key that it authenticates with vouches for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<KeyVersion>,
}

/// Why a sign-on failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SignOnError {
    #[error("the other side does not speak Brine's sign-on")]
    Foreign,
    #[error("the port for minions and the port for peers are mixed up")]
    WrongPort,
    #[error(
        "the other side speaks protocol version {0} and this one {VERSION}; upgrade masters first"
    )]
    Version(u8),
    #[error(
        "it accepts no minions until it has joined a cluster; run there: brine-run cluster.members"
    )]
    NotReady,
    #[error("the other side's hello is not valid: {0}")]
    Hello(String),
}

impl From<snow::Error> for SignOnError {
    fn from(_: snow::Error) -> Self {
        Self::Foreign
    }
}

/// The result of a completed sign-on: proof that the other side holds `key`, and the session's
/// ciphers.
#[non_exhaustive]
pub struct SignedOn<Who> {
    pub key: PublicKey,
    pub hello: Hello<Who>,
    /// The handshake hash. It is the same on both sides and unique to this sign-on, so a proof can
    /// be bound to it.
    pub transcript: [u8; 32],
    pub sealer: Sealer,
    pub opener: Opener,
}

/// The caller, after its first frame.
pub struct AwaitingAnswer(HandshakeState);

impl AwaitingAnswer {
    /// Returns the first frame to send.
    pub fn start(port: Port, key: &KeyPair) -> Result<(Self, Vec<u8>), SignOnError> {
        Self::start_trusting(port, key, None)
    }

    /// Like [`start`](Self::start), but asks a master with several keys to use one of `trusted`.
    pub fn start_trusting(
        port: Port,
        key: &KeyPair,
        trusted: Option<&[KeyDigest]>,
    ) -> Result<(Self, Vec<u8>), SignOnError> {
        let prologue = prologue(port);
        let mut noise = builder(key, &prologue)?.build_initiator()?;
        let mut payload = Vec::from_iter(trusted.map(|_| KEY_LIST));
        payload.extend(trusted.into_iter().flatten().take(MAX_TRUSTED_KEYS).flat_map(|it| it.0));
        let frame = [&prologue[..], &write(&mut noise, &payload)?].concat();
        Ok((Self(noise), frame))
    }

    pub fn handle<Who: DeserializeOwned>(
        mut self,
        frame: &[u8],
    ) -> Result<AwaitingTrust<Who>, SignOnError> {
        match frame {
            [REFUSED, VERSION] => Err(SignOnError::WrongPort),
            [REFUSED, _, NOT_READY] => Err(SignOnError::NotReady),
            [REFUSED, highest] => Err(SignOnError::Version(*highest)),
            [VERSION, message @ ..] => {
                let (key, hello) = read_hello(&mut self.0, message)?;
                Ok(AwaitingTrust { noise: self.0, key, hello })
            }
            _ => Err(SignOnError::Foreign),
        }
    }
}

/// The caller, once it knows the other side's key. It continues only if it trusts that key.
pub struct AwaitingTrust<Who> {
    noise: HandshakeState,
    key: PublicKey,
    hello: Hello<Who>,
}

impl<Who> AwaitingTrust<Who> {
    pub fn key(&self) -> PublicKey {
        self.key
    }

    pub fn hello(&self) -> &Hello<Who> {
        &self.hello
    }

    /// Returns the last frame to send.
    pub fn trust(
        mut self,
        own_hello: &Hello<impl Serialize>,
    ) -> Result<(SignedOn<Who>, Vec<u8>), SignOnError> {
        let frame = write(&mut self.noise, &codec::encode(own_hello))?;
        Ok((finish(self.noise, self.key, self.hello), frame))
    }
}

/// The listening side, after its answer.
pub struct AwaitingCaller(HandshakeState);

impl AwaitingCaller {
    /// Takes the caller's first frame and returns the answer. On an error, send [`refusal`].
    pub fn answer(
        port: Port,
        key: &KeyPair,
        own_hello: &Hello<impl Serialize>,
        frame: &[u8],
    ) -> Result<(Self, Vec<u8>), SignOnError> {
        let prologue = prologue(port);
        let message = match frame.split_first_chunk::<7>() {
            Some((theirs, message)) if *theirs == prologue => message,
            Some(([b'B', b'R', b'I', b'N', b'E', _, VERSION], _)) => {
                return Err(SignOnError::WrongPort);
            }
            Some(([b'B', b'R', b'I', b'N', b'E', _, other], _)) => {
                return Err(SignOnError::Version(*other));
            }
            _ => return Err(SignOnError::Foreign),
        };
        let mut noise = builder(key, &prologue)?.build_responder()?;
        noise.read_message(message, &mut vec![0; message.len()])?;
        let frame = [&[VERSION][..], &write(&mut noise, &codec::encode(own_hello))?].concat();
        Ok((Self(noise), frame))
    }

    pub fn handle<Who: DeserializeOwned>(
        mut self,
        frame: &[u8],
    ) -> Result<SignedOn<Who>, SignOnError> {
        let (key, hello) = read_hello(&mut self.0, frame)?;
        Ok(finish(self.0, key, hello))
    }
}

/// The trusted keys listed in a first frame. `None` if the caller does not support rotation.
pub fn trusted_keys(frame: &[u8]) -> Option<Vec<KeyDigest>> {
    let digests = frame.get(OPENING_BYTES..)?.strip_prefix(&[KEY_LIST])?;
    Some(digests.as_chunks().0.iter().copied().map(KeyDigest).collect())
}

/// The answer to a first frame that cannot be served.
pub fn refusal() -> Vec<u8> {
    vec![REFUSED, VERSION]
}

/// The answer of a master that does not have its cluster's key yet. It contains no key, since a
/// minion would pin it.
pub fn not_ready() -> Vec<u8> {
    vec![REFUSED, VERSION, NOT_READY]
}

fn prologue(port: Port) -> [u8; 7] {
    [b'B', b'R', b'I', b'N', b'E', port as u8, VERSION]
}

fn builder<'a>(key: &'a KeyPair, prologue: &'a [u8]) -> Result<snow::Builder<'a>, snow::Error> {
    snow::Builder::new(PATTERN.parse()?).local_private_key(key.expose_secret())?.prologue(prologue)
}

fn write(noise: &mut HandshakeState, payload: &[u8]) -> Result<Vec<u8>, SignOnError> {
    let mut message = [0; limits::UNAUTHENTICATED_BYTES - 1];
    let len = noise.write_message(payload, &mut message)?;
    Ok(message[..len].to_vec())
}

fn read_hello<Who: DeserializeOwned>(
    noise: &mut HandshakeState,
    message: &[u8],
) -> Result<(PublicKey, Hello<Who>), SignOnError> {
    let mut payload = [0; limits::UNAUTHENTICATED_BYTES];
    let len = noise.read_message(message, &mut payload)?;
    let key = noise.get_remote_static().and_then(|key| key.try_into().ok());
    let hello =
        codec::decode(&payload[..len]).map_err(|why| SignOnError::Hello(why.to_string()))?;
    Ok((PublicKey(key.ok_or(SignOnError::Foreign)?), hello))
}

fn finish<Who>(mut noise: HandshakeState, key: PublicKey, hello: Hello<Who>) -> SignedOn<Who> {
    let transcript = noise.get_handshake_hash().try_into().expect("BLAKE2s gives 32 bytes");
    let (mut send, mut receive) = noise.dangerously_get_raw_split();
    if !noise.is_initiator() {
        std::mem::swap(&mut send, &mut receive);
    }
    SignedOn { key, hello, transcript, sealer: Sealer::new(send), opener: Opener::new(receive) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(who: &str) -> Hello<String> {
        Hello { who: who.into(), release: "1".into(), heartbeat_ms: 1000, key: None }
    }

    #[test]
    fn each_side_learns_the_others_key_and_hello_and_can_seal_for_it() {
        let (minion_key, master_key) = (KeyPair::generate(), KeyPair::generate());
        let (minion, first) = AwaitingAnswer::start(Port::Minions, &minion_key).unwrap();
        let (master, second) =
            AwaitingCaller::answer(Port::Minions, &master_key, &hello("m1"), &first).unwrap();
        let (mut minion, third) =
            minion.handle::<String>(&second).unwrap().trust(&hello("web")).unwrap();
        let mut master = master.handle::<String>(&third).unwrap();

        assert_eq!((minion.key, minion.hello.who.as_str()), (master_key.public(), "m1"));
        assert_eq!((master.key, master.hello.who.as_str()), (minion_key.public(), "web"));
        assert_eq!(minion.transcript, master.transcript);
        let envelope = minion.sealer.seal(b"up").remove(0);
        assert_eq!(master.opener.open(envelope.clone(), 9).unwrap().unwrap(), b"up");
        assert!(minion.opener.open(envelope, 9).is_err(), "an envelope was reflected");

        let (again, _) =
            AwaitingCaller::answer(Port::Minions, &master_key, &hello("m1"), &first).unwrap();
        assert!(again.handle::<String>(&third).is_err(), "a sign-on was replayed");
    }

    #[test]
    fn another_port_or_version_is_named() {
        let key = KeyPair::generate();
        let answer =
            |frame: &[u8]| AwaitingCaller::answer(Port::Peers, &key, &hello("m1"), frame).err();
        let (caller, mut first) = AwaitingAnswer::start(Port::Minions, &key).unwrap();
        assert_eq!(answer(&first), Some(SignOnError::WrongPort));
        assert_eq!(caller.handle::<String>(&refusal()).err(), Some(SignOnError::WrongPort));
        first[6] = 9;
        assert_eq!(answer(&first), Some(SignOnError::Version(9)));
        assert_eq!(answer(b"hello"), Some(SignOnError::Foreign));
    }
}
