//! The only handle on the master that HTTP has. All that it offers passes through [`handle`].

use std::marker::PhantomData;
use std::sync::Arc;

use brine_access::{Denied, Principal, Rights};
use brine_index::IndexError;
use brine_matchers::MatchError;
use brine_runtime::cli::UsageError;
pub(crate) use brine_runtime::ipc::Piece;
use brine_runtime::ipc::{
    NotFound, OverLimit, ReplySink, ReplyStream, TooLarge, Unavailable, last_frame,
};
use brine_wire::minion::jobs::Jid;
use serde::de::DeserializeOwned;

use super::request::Request;
use super::{Master, handle};
use crate::audit::Unwritable;
use crate::inventory::shards::QueryError;
use crate::jobs::NoTargets;

#[derive(Clone)]
pub(crate) struct Client {
    pub(super) master: Arc<Master>,
}

/// A request's reply. The request runs only while this is polled, and ends when this is dropped.
pub(crate) struct Reply<Item> {
    /// `None` once the reply's last frame has been taken.
    stream: Option<ReplyStream>,
    /// Those that [`next_item`](Self::next_item) has passed over.
    pub(crate) warnings: Vec<String>,
    item: PhantomData<fn() -> Item>,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ApiError {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    Denied,
    Usage,
    NotFound,
    NoTargets,
    Limit,
    TooLarge,
    Unavailable,
    Other,
}

impl Client {
    pub(crate) fn new(master: &Master) -> Self {
        Self { master: Arc::new(master.clone()) }
    }

    /// Each variant of [`Request`] says what its `Item` is.
    pub(crate) fn send<Item>(&self, principal: Principal, request: Request) -> Reply<Item> {
        let master = self.master.clone();
        let reply = move |sink| async move { handle(&master, principal, request, sink).await };
        Reply { stream: Some(ReplySink::stream(reply)), warnings: Vec::new(), item: PhantomData }
    }

    /// A jid for [`Request::RunWithJid`].
    pub(crate) fn new_jid(&self) -> Jid {
        self.master.jobs.new_jid()
    }

    /// For showing a user what they may do. Every request is decided again.
    pub(crate) fn rights(&self, principal: &Principal) -> Result<Rights, ApiError> {
        Ok(self.master.rights(principal)?)
    }
}

/// The methods are cancel-safe.
impl<Item: DeserializeOwned> Reply<Item> {
    /// `None` once the reply is complete.
    pub(crate) async fn next(&mut self) -> Result<Option<Piece<Item>>, ApiError> {
        match &mut self.stream {
            Some(stream) => Ok(stream.next_piece().await?),
            None => Ok(None),
        }
    }

    pub(crate) async fn next_item(&mut self) -> Result<Option<Item>, ApiError> {
        loop {
            match self.next().await? {
                Some(Piece::Item(item)) => return Ok(Some(item)),
                Some(Piece::Warning(text)) => self.warnings.push(text),
                None => return Ok(None),
            }
        }
    }

    /// Reads a reply that has exactly one item.
    pub(crate) async fn only_item(&mut self) -> Result<Item, ApiError> {
        let item = self.next_item().await?;
        self.next_item().await?;
        item.ok_or_else(|| ApiError::new(ErrorKind::Other, "the answer is empty"))
    }

    /// The bytes that the socket would carry. The last frame has the outcome.
    pub(crate) async fn next_frame(&mut self) -> Option<Vec<u8>> {
        let outcome = match self.stream.as_mut()?.next_frame().await {
            Ok(Some(frame)) => return Some(frame),
            end => end.map(drop),
        };
        self.stream = None;
        Some(last_frame(outcome))
    }
}

impl ApiError {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        let otherwise = if error.is::<UsageError>() { ErrorKind::Usage } else { ErrorKind::Other };
        Self::new(error.chain().find_map(kind_of).unwrap_or(otherwise), format!("{error:#}"))
    }
}

fn kind_of(cause: &(dyn std::error::Error + 'static)) -> Option<ErrorKind> {
    // These wrappers are transparent, so a chain of causes passes over what they hold.
    if let Some(error) = cause.downcast_ref::<QueryError>() {
        return match error {
            QueryError::Index(error) => kind_of(error),
            QueryError::Unavailable(_) => Some(ErrorKind::Unavailable),
            QueryError::Other(error) => error.chain().find_map(kind_of),
        };
    }
    let is_bad_regex = cause.is::<MatchError>()
        || matches!(cause.downcast_ref::<IndexError>(), Some(IndexError::Match(_)));
    Some(match cause.downcast_ref::<ApiError>() {
        Some(known) => known.kind,
        None if cause.is::<Denied>() => ErrorKind::Denied,
        None if cause.is::<UsageError>() || is_bad_regex => ErrorKind::Usage,
        None if cause.is::<NotFound>() => ErrorKind::NotFound,
        None if cause.is::<NoTargets>() => ErrorKind::NoTargets,
        None if cause.is::<OverLimit>() => ErrorKind::Limit,
        None if cause.is::<TooLarge>() => ErrorKind::TooLarge,
        None if cause.is::<Unavailable>() || cause.is::<Unwritable>() => ErrorKind::Unavailable,
        None => return None,
    })
}
