//! The daemon's end of a reply, and ways to read it within the daemon's own process.

use std::pin::Pin;

use anyhow::{Context, Result};
use brine_wire::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::{Reply, frame};
use crate::cli::UsageError;

/// Sends reply items to a client. Sending applies backpressure, so a stalled client costs no
/// memory, and fails once the client has disconnected.
#[derive(Clone)]
pub struct ReplySink(pub(super) mpsc::Sender<Vec<u8>>);

impl ReplySink {
    /// Runs a request handler in-process, without a socket, and passes each item to `on_item`.
    pub async fn collect<Item: DeserializeOwned, Answer: Future<Output = Result<()>>>(
        handler: impl FnOnce(Self) -> Answer,
        mut on_item: impl FnMut(Item),
    ) -> Result<()> {
        let (sink, mut frames) = mpsc::channel::<Vec<u8>>(4);
        let taking = async {
            while let Some(frame) = frames.recv().await {
                match codec::decode(&frame[4..])? {
                    Reply::Item(item) => on_item(item),
                    Reply::Warning(text) => tracing::debug!("{text}"),
                    Reply::Done | Reply::Failed(_) | Reply::UsageError(_) => {}
                }
            }
            Ok(())
        };
        tokio::try_join!(handler(Self(sink)), taking).map(drop)
    }

    /// Like [`collect`](Self::collect), for a caller that reads at its own pace.
    pub fn stream<Answer>(handler: impl FnOnce(Self) -> Answer) -> ReplyStream
    where
        Answer: Future<Output = Result<()>> + Send + 'static,
    {
        let (sink, frames) = mpsc::channel(4);
        ReplyStream { handler: Some(Box::pin(handler(Self(sink)))), outcome: Ok(()), frames }
    }

    pub async fn send(&self, item: impl Serialize) -> Result<()> {
        self.reply(frame(&Reply::Item(item))).await
    }

    /// Like [`send`](Self::send), for blocking threads.
    pub fn send_blocking(&self, item: impl Serialize) -> Result<()> {
        self.0.blocking_send(frame(&Reply::Item(item))).context("the client has disconnected")
    }

    /// Prints a warning on the client's standard error.
    pub async fn warn(&self, text: String) -> Result<()> {
        self.reply(frame(&Reply::<()>::Warning(text))).await
    }

    pub(super) async fn reply(&self, frame: Vec<u8>) -> Result<()> {
        self.0.send(frame).await.context("the client has disconnected")
    }
}

/// A part of a reply.
#[derive(Debug)]
pub enum Piece<Item> {
    Item(Item),
    Warning(String),
}

/// The reply of a handler in this process. The handler runs only while this is polled, and ends
/// when this is dropped. The methods are cancel-safe.
pub struct ReplyStream {
    /// `None` once it has returned `outcome`.
    handler: Option<Pin<Box<dyn Future<Output = Result<()>> + Send>>>,
    outcome: Result<()>,
    frames: mpsc::Receiver<Vec<u8>>,
}

impl ReplyStream {
    /// `None` once the reply is complete. The handler's error comes after all that it sent.
    pub async fn next_piece<Item: DeserializeOwned>(&mut self) -> Result<Option<Piece<Item>>> {
        let Some(frame) = self.next_frame().await? else { return Ok(None) };
        Ok(match codec::decode(&frame[4..])? {
            Reply::Item(item) => Some(Piece::Item(item)),
            Reply::Warning(text) => Some(Piece::Warning(text)),
            Reply::Done | Reply::Failed(_) | Reply::UsageError(_) => None,
        })
    }

    /// The next item or warning, as the socket would carry it.
    pub async fn next_frame(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(handler) = &mut self.handler {
            self.outcome = tokio::select! {
                biased;
                Some(frame) = self.frames.recv() => return Ok(Some(frame)),
                outcome = handler => outcome,
            };
            self.handler = None;
        }
        match self.frames.try_recv() {
            Ok(frame) => Ok(Some(frame)),
            Err(_) => std::mem::replace(&mut self.outcome, Ok(())).map(|()| None),
        }
    }
}

/// The frame that ends a reply on the socket.
pub fn last_frame(outcome: Result<()>) -> Vec<u8> {
    frame(&match outcome {
        Ok(()) => Reply::<()>::Done,
        Err(error) if UsageError::is_cause_of(&error) => Reply::UsageError(format!("{error:#}")),
        Err(error) => Reply::Failed(format!("{error:#}")),
    })
}
