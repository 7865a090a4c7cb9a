//! Reads requests' bodies, within limits on their size, their time and the memory of them all.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use axum::http::request::Parts;
use brine_runtime::locked::Locked;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::caller::{Address, Caller, header_token};
use super::error::HttpError;
use super::state::Http;

const BODY_TIME: Duration = Duration::from_secs(30);

/// A body of this size counts against no budget, so that signing in always works.
pub(super) const SMALL_BYTES: usize = 16 << 10;

/// The bytes of large bodies that are in memory.
#[derive(Clone, Default)]
pub(super) struct Uploads(Arc<Mutex<HashMap<Budget, usize>>>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Budget {
    Strangers,
    Network(IpAddr),
    User(String),
}

/// A body's share of its budgets, until this is dropped.
pub(super) struct Reservation {
    uploads: Uploads,
    budgets: Vec<Budget>,
    bytes: usize,
}

impl Uploads {
    pub(super) async fn read(
        &self,
        parts: &Parts,
        body: Body,
        http: &Http,
    ) -> Result<(Bytes, Reservation), HttpError> {
        timeout(BODY_TIME, self.collect(parts, body, http)).await.unwrap_or_else(|_| {
            let why = format!("the body did not arrive within {} seconds", BODY_TIME.as_secs());
            Err(HttpError::new(StatusCode::REQUEST_TIMEOUT, "limit", why))
        })
    }

    async fn collect(
        &self,
        parts: &Parts,
        body: Body,
        http: &Http,
    ) -> Result<(Bytes, Reservation), HttpError> {
        let max_bytes = http.settings.max_body_bytes;
        let too_large = || {
            let why = format!("the body is over {max_bytes} bytes, which is max_request_body_size");
            HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "limit", why)
        };
        if HttpBody::size_hint(&body).lower() > max_bytes as u64 {
            return Err(too_large());
        }
        let mut reservation = Reservation { uploads: self.clone(), budgets: Vec::new(), bytes: 0 };
        let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(piece) = pieces.next().await {
            let piece =
                piece.map_err(|_| HttpError::usage("the body is cut short or malformed"))?;
            let size = bytes.len() + piece.len();
            if size > max_bytes {
                return Err(too_large());
            }
            if size > SMALL_BYTES {
                if reservation.budgets.is_empty() {
                    reservation.budgets = budgets(parts, http).await;
                }
                reservation.grow_to(size, max_bytes)?;
            }
            bytes.extend_from_slice(&piece);
        }
        Ok((bytes.into(), reservation))
    }
}

/// The route decides about credentials that do not hold.
async fn budgets(parts: &Parts, http: &Http) -> Vec<Budget> {
    if let Some(token) = header_token(&parts.headers)
        && let Ok(caller) = Caller::with_token(token, parts, http).await
    {
        return vec![Budget::User(caller.session.principal.who.account())];
    }
    vec![Budget::Network(brine_http::network_of(Address::of(parts).0)), Budget::Strangers]
}

impl Budget {
    /// How many bodies of the greatest size it has room for.
    fn bodies(&self) -> usize {
        match self {
            Self::Network(_) => 2,
            Self::Strangers => 8,
            Self::User(_) => 16,
        }
    }
}

impl Reservation {
    fn grow_to(&mut self, size: usize, max_bytes: usize) -> Result<(), HttpError> {
        let (mut used, more) = (self.uploads.0.locked(), size - self.bytes);
        let is_spent = |it: &Budget| used.get(it).unwrap_or(&0) + more > it.bodies() * max_bytes;
        if self.budgets.iter().any(is_spent) {
            let why = "too many large requests are under way; try again";
            return Err(HttpError::new(StatusCode::TOO_MANY_REQUESTS, "limit", why));
        }
        self.budgets.iter().for_each(|it| *used.entry(it.clone()).or_default() += more);
        self.bytes = size;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for budget in &self.budgets {
            let mut used = self.uploads.0.locked();
            if let Some(left) = used.remove(budget).map(|bytes| bytes - self.bytes)
                && left > 0
            {
                used.insert(budget.clone(), left);
            }
        }
    }
}
