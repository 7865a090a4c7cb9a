//! The port for peers: answers followers from the catalog and the chunk store.

use std::sync::Arc;

use anyhow::Result;
use brine_common::service::blocking;
use brine_common::transport::{Connection, Incoming, Listener};
use brine_wire::peer_link::{FetchChunks, FetchManifests, Follow, ToPeer};
use serde_bytes::ByteBuf;
use tokio::task::JoinSet;

use super::Links;
use crate::registry::StoredChunk;

/// No body is added to a reply that would then be larger than this, unless it is the first.
const REPLY_BYTES: usize = 2 << 20;

pub(super) async fn serve(mut listener: Listener, links: Arc<Links>) {
    while let Some(connection) = listener.accept().await {
        let links = links.clone();
        tokio::spawn(async move {
            // The side that dials is the one that warns, once, of a link that fails.
            if let Err(reason) = converse(connection, links).await {
                tracing::debug!("a connection to the port for peers ended: {reason:#}");
            }
        });
    }
}

async fn converse(connection: Connection, links: Arc<Links>) -> Result<()> {
    let mut session = links.answer(connection).await?;
    links.peer_appeared.notify_waiters();
    let mut answering = JoinSet::new();
    loop {
        answering.spawn(answer(session.receive().await?, links.clone()));
        while answering.try_join_next().is_some() {}
    }
}

async fn answer(Incoming { message, responder }: Incoming<ToPeer>, links: Arc<Links>) {
    match message {
        ToPeer::Prove(_) => responder.fail("the secret is already proved"),
        ToPeer::Follow(follow) => responder.reply::<Follow>(&links.catalog.news(&follow).await),
        ToPeer::FetchManifests(FetchManifests(heads)) => {
            responder.reply::<FetchManifests>(&links.registry.manifests(heads).await);
        }
        ToPeer::FetchChunks(FetchChunks(names)) => {
            let chunks = links.registry.chunks(names).await;
            blocking(move || responder.reply::<FetchChunks>(&bodies(&chunks))).await;
        }
    }
}

/// A damaged chunk counts as gone. Reading it sets its repair going, and the follower asks again.
fn bodies(chunks: &[Option<Arc<StoredChunk>>]) -> Vec<Option<ByteBuf>> {
    let (mut bodies, mut bytes) = (Vec::new(), 0);
    for chunk in chunks {
        let body = chunk.as_deref().and_then(|chunk| chunk.body().ok());
        bytes += body.as_ref().map_or(0, Vec::len);
        if bytes > REPLY_BYTES && !bodies.is_empty() {
            break;
        }
        bodies.push(body.map(ByteBuf::from));
    }
    bodies
}
