//! Writes an answer as JSON or YAML. A small one is sent whole, with the status of its outcome, and
//! a large one streams.

use std::fmt::{Display, Write};

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use brine_runtime::output;
use brine_wire::value::{Value, text};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::http::caller;
use crate::http::error::HttpError;
use crate::http::stream::token_ended;

/// An answer starts to stream at this size.
const PIECE_BYTES: usize = 256 << 10;

const MAX_WARNINGS: usize = 4;
const WARNING_BYTES: usize = 500;

/// The form that the client accepts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Accept {
    Json,
    Yaml,
}

/// Builds a JSON document.
pub(super) struct Writer {
    text: String,
    /// The closing brackets of the lists and maps that are open.
    open: Vec<char>,
    needs_comma: bool,
    /// salt-api's shapes have no place for these, so they become headers.
    pub(super) warnings: Vec<String>,
    pieces: mpsc::Sender<Result<Piece, HttpError>>,
}

struct Piece {
    text: String,
    warnings: Vec<String>,
    is_last: bool,
}

impl Accept {
    pub(super) fn of(headers: &HeaderMap) -> Result<Self, HttpError> {
        let offers = caller::text(headers, "accept").unwrap_or("*/*").to_ascii_lowercase();
        let ranked = offers.rsplit(',').filter_map(|offer| {
            let mut parts = offer.split(';').map(str::trim);
            let (form, is_named) = match parts.next()? {
                "application/json" => (Self::Json, true),
                "application/x-yaml" | "application/yaml" | "text/yaml" => (Self::Yaml, true),
                "application/*" | "*/*" => (Self::Json, false),
                _ => return None,
            };
            let quality = parts.find_map(|part| part.strip_prefix("q=")?.parse::<f32>().ok());
            let quality = (quality.unwrap_or(1.0) * 1000.0) as u32;
            (quality > 0).then_some((form, (quality, is_named)))
        });
        ranked.max_by_key(|(_, rank)| *rank).map(|(form, _)| form).ok_or_else(|| {
            let why = "the answer is application/json or application/x-yaml; Accept has neither";
            HttpError::new(StatusCode::NOT_ACCEPTABLE, "usage", why)
        })
    }

    pub(super) fn respond(self, value: &Value) -> Response {
        self.response(match self {
            Self::Json => value.to_string().into(),
            Self::Yaml => output::yaml_text(value, 2).into(),
        })
    }

    /// Answers with what `write` writes. It stops if the client leaves, or once `ended` completes.
    pub(super) async fn stream(
        self,
        ended: BoxFuture<'static, ()>,
        write: impl FnOnce(Writer) -> BoxFuture<'static, Result<Writer, HttpError>>,
    ) -> Result<Response, HttpError> {
        let (sender, mut pieces) = mpsc::channel(1);
        let (text, open, warnings) = Default::default();
        let writing =
            write(Writer { text, open, needs_comma: false, warnings, pieces: sender.clone() });
        tokio::spawn(async move {
            let last = tokio::select! {
                written = writing => written.map(Writer::finish),
                () = ended => Err(token_ended()),
                () = sender.closed() => return,
            };
            let _ = sender.send(last).await;
        });
        let first = next_piece(&mut pieces).await?;
        let mut response = match (first.is_last, self) {
            (true, Self::Json) => self.response(first.text.into()),
            (true, Self::Yaml) => {
                self.respond(&text::parse(first.text).map_err(anyhow::Error::from)?)
            }
            // JSON is also YAML. An error breaks the connection, since the status has been sent.
            (false, _) => {
                let rest = stream::try_unfold(Some(pieces), |pieces| async move {
                    let Some(mut pieces) = pieces else { return Ok::<_, HttpError>(None) };
                    let Piece { text, is_last, .. } = next_piece(&mut pieces).await?;
                    Ok(Some((Bytes::from(text), (!is_last).then_some(pieces))))
                });
                self.response(Body::from_stream(stream::iter([Ok(first.text.into())]).chain(rest)))
            }
        };
        for warning in first.warnings.iter().take(MAX_WARNINGS) {
            let printable = warning.chars().map(|c| if matches!(c, ' '..='~') { c } else { '?' });
            if let Ok(value) =
                HeaderValue::try_from(String::from_iter(printable.take(WARNING_BYTES)))
            {
                response.headers_mut().append("x-brine-warning", value);
            }
        }
        Ok(response)
    }

    fn response(self, body: Body) -> Response {
        let content_type = match self {
            Self::Json => "application/json",
            Self::Yaml => "application/x-yaml",
        };
        ([(header::CONTENT_TYPE, content_type)], body).into_response()
    }
}

async fn next_piece(
    pieces: &mut mpsc::Receiver<Result<Piece, HttpError>>,
) -> Result<Piece, HttpError> {
    pieces.recv().await.unwrap_or_else(|| Err(anyhow::anyhow!("the answer was cut short").into()))
}

impl Writer {
    pub(super) fn open_map(&mut self) -> &mut Self {
        self.open('{', '}')
    }

    pub(super) fn open_list(&mut self) -> &mut Self {
        self.open('[', ']')
    }

    /// Closes the innermost list or map.
    pub(super) fn close(&mut self) -> &mut Self {
        self.text.extend(self.open.pop());
        self.needs_comma = true;
        self
    }

    pub(super) fn key(&mut self, key: &str) -> &mut Self {
        self.value(&key.into()).text.push_str(": ");
        self.needs_comma = false;
        self
    }

    pub(super) fn value(&mut self, value: &Value) -> &mut Self {
        self.member(value)
    }

    /// Writes a piece of a string. `is_first` opens it, and [`close`](Self::close) ends it.
    pub(super) fn string_piece(&mut self, piece: &str, is_first: bool) {
        if is_first {
            self.open('"', '"');
        }
        let quoted = Value::from(piece).to_string();
        self.text.push_str(&quoted[1..quoted.len() - 1]);
    }

    /// Sends what has been written if it is large, and waits for a slow client.
    pub(super) async fn flush(&mut self) {
        if self.text.len() >= PIECE_BYTES {
            let piece = self.take(false);
            let _ = self.pieces.send(Ok(piece)).await;
        }
    }

    fn open(&mut self, opening: char, closing: char) -> &mut Self {
        self.member(&opening).open.push(closing);
        self.needs_comma = false;
        self
    }

    fn member(&mut self, json: &dyn Display) -> &mut Self {
        let comma = if std::mem::replace(&mut self.needs_comma, true) { ", " } else { "" };
        let _ = write!(self.text, "{comma}{json}");
        self
    }

    fn finish(mut self) -> Piece {
        self.text.extend(self.open.drain(..).rev());
        self.take(true)
    }

    fn take(&mut self, is_last: bool) -> Piece {
        let (text, warnings) = (std::mem::take(&mut self.text), std::mem::take(&mut self.warnings));
        Piece { text, warnings, is_last }
    }
}
