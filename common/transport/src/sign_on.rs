//! Runs the sign-on of `brine_wire` over a connection.

use std::sync::Arc;
use std::time::Duration;

use brine_wire::link::sign_on::{
    AwaitingAnswer, AwaitingCaller, Hello, Port, SignedOn, not_ready, refusal, trusted_keys,
};
use brine_wire::types::rotation::{KeyDigest, KeyVersion};
use brine_wire::{KeyPair, PublicKey};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Connection, LinkError, Session};

pub(super) const SIGN_ON_TIMEOUT: Duration = Duration::from_secs(10);

/// Limits concurrent handshake replies, which are costly. In a reconnection storm the socket is
/// then still read, and handshakes in progress can finish. A caller that has queued too long to
/// finish is dropped.
static HANDSHAKE_PERMITS: Semaphore = Semaphore::const_new(8);
const QUEUE_TIMEOUT: Duration = Duration::from_secs(7);

/// One side's key and identity for a sign-on.
#[derive(Debug, Clone)]
pub struct Credentials<Own> {
    port: Port,
    key: KeyPair,
    hello: Hello<Own>,
    offers: Arc<[KeyOffer]>,
}

/// A key that a master uses for a caller that trusts it.
#[derive(Debug, Clone)]
pub struct KeyOffer {
    key: KeyPair,
    digest: KeyDigest,
    /// The current key version, as reported to that caller.
    version: KeyVersion,
}

impl KeyOffer {
    pub fn new(key: KeyPair, version: KeyVersion) -> Self {
        Self { digest: key.public().digest(), key, version }
    }
}

/// The other side of a session, which has proved that it holds `key`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Remote<Who> {
    pub who: Who,
    pub key: PublicKey,
    pub release: String,
    /// Its IP address, for display.
    pub address: String,
    /// The same on both sides, and unique to this session.
    pub transcript: [u8; 32],
    /// It dialled and listed its trusted keys, so it supports key rotation.
    pub follows_rotations: bool,
}

impl<Own: Serialize> Credentials<Own> {
    /// `heartbeat` applies to the sessions that this side dials.
    pub fn new(port: Port, key: KeyPair, who: Own, heartbeat: Duration) -> Self {
        let heartbeat_ms = heartbeat.as_millis().try_into().unwrap_or(u32::MAX);
        let hello =
            Hello { who, release: brine_runtime::RELEASE.to_owned(), heartbeat_ms, key: None };
        Self { port, key, hello, offers: Arc::default() }
    }

    /// Adds keys that callers may ask for. The first is the current key, and is used for a caller
    /// that trusts none of them. A caller without rotation support gets the key passed to
    /// [`new`](Self::new).
    pub fn with_offers(self, offers: Arc<[KeyOffer]>) -> Self {
        Self { offers, ..self }
    }

    pub fn key_version(&self) -> Option<KeyVersion> {
        self.offers.first().map(|offer| offer.version)
    }

    /// Signs on as the dialling side. `trust` checks the other side's key before this side reveals
    /// anything about itself.
    pub async fn initiate<Who: DeserializeOwned, Out, In: DeserializeOwned + Send + 'static>(
        &self,
        connection: Connection,
        trust: impl FnOnce(PublicKey) -> Result<(), String>,
    ) -> Result<(Remote<Who>, Session<Out, In>), LinkError> {
        self.initiate_trusting(connection, None, |key, _| trust(key)).await
    }

    /// Like [`initiate`](Self::initiate), but `trust` also sees the other side's hello, and that
    /// side is asked to use one of the `trusted` keys.
    pub async fn initiate_trusting<
        Who: DeserializeOwned,
        Out,
        In: DeserializeOwned + Send + 'static,
    >(
        &self,
        mut connection: Connection,
        trusted: Option<&[KeyDigest]>,
        trust: impl FnOnce(PublicKey, &Hello<Who>) -> Result<(), String>,
    ) -> Result<(Remote<Who>, Session<Out, In>), LinkError> {
        let (caller, opening) = AwaitingAnswer::start_trusting(self.port, &self.key, trusted)?;
        connection.send(&opening);
        let answer = timeout(SIGN_ON_TIMEOUT, connection.receive())
            .await
            .map_err(|_| LinkError::SignOnTimedOut)??;
        let answered = caller.handle(&answer)?;
        trust(answered.key(), answered.hello()).map_err(LinkError::Untrusted)?;
        let (signed_on, last) = answered.trust(&self.hello)?;
        connection.state.admit();
        connection.send(&last);
        Ok(begin(connection, signed_on, self.hello.heartbeat_ms, false))
    }

    /// Signs on as the listening side. The limits for unauthenticated clients apply until the
    /// caller is [admitted](super::Sender::admit).
    pub async fn respond<Who: DeserializeOwned, Out, In: DeserializeOwned + Send + 'static>(
        &self,
        mut connection: Connection,
    ) -> Result<(Remote<Who>, Session<Out, In>), LinkError> {
        let exchange = async {
            let opening = connection.receive().await?;
            let permit = timeout(QUEUE_TIMEOUT, HANDSHAKE_PERMITS.acquire())
                .await
                .map_err(|_| LinkError::SignOnTimedOut)?;
            if let Some(reason) = connection.state.ended() {
                return Err(reason.clone());
            }
            let trusted = trusted_keys(&opening);
            let answered = {
                let (key, hello) = self.choose_key(trusted.as_deref());
                AwaitingCaller::answer(self.port, key, &hello, &opening)
            };
            let (listener, answer) = answered.inspect_err(|_| connection.send(&refusal()))?;
            connection.send(&answer);
            tokio::task::yield_now().await;
            drop(permit);
            let signed_on: SignedOn<Who> = listener.handle(&connection.receive().await?)?;
            Ok::<_, LinkError>((signed_on, trusted.is_some()))
        };
        let (signed_on, follows_rotations) =
            timeout(SIGN_ON_TIMEOUT, exchange).await.map_err(|_| LinkError::SignOnTimedOut)??;
        let heartbeat_ms = signed_on.hello.heartbeat_ms;
        Ok(begin(connection, signed_on, heartbeat_ms, follows_rotations))
    }

    fn choose_key(&self, trusted: Option<&[KeyDigest]>) -> (&KeyPair, Hello<&Own>) {
        let offer = trusted.and_then(|trusted| {
            self.offers.iter().find(|offer| trusted.contains(&offer.digest)).or(self.offers.first())
        });
        let hello = Hello {
            who: &self.hello.who,
            release: self.hello.release.clone(),
            heartbeat_ms: self.hello.heartbeat_ms,
            key: offer.map(|offer| offer.version).or(self.key_version()),
        };
        (offer.map_or(&self.key, |offer| &offer.key), hello)
    }
}

/// Tells a caller that this master is not ready, and waits for it to hang up.
pub async fn reject_not_ready(mut connection: Connection) {
    let exchange = async {
        connection.receive().await?;
        connection.send(&not_ready());
        connection.receive().await
    };
    let _ = timeout(SIGN_ON_TIMEOUT, exchange).await;
}

fn begin<Who, Out, In: DeserializeOwned + Send + 'static>(
    connection: Connection,
    signed_on: SignedOn<Who>,
    heartbeat_ms: u32,
    follows_rotations: bool,
) -> (Remote<Who>, Session<Out, In>) {
    let SignedOn { key, hello, transcript, sealer, opener, .. } = signed_on;
    let address = connection.state.address.get().cloned().unwrap_or_default();
    let remote = Remote {
        who: hello.who,
        key,
        release: hello.release,
        address,
        transcript,
        follows_rotations,
    };
    let heartbeat = Duration::from_millis(heartbeat_ms.clamp(100, 60_000).into());
    (remote, Session::begin(connection, sealer, opener, heartbeat))
}
