//! `/keys`: lists minions' keys, and makes one for a new minion.

use std::io;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use brine_access::Principal;
use brine_runtime::clock::Timestamp;
use brine_wire::value::{Value, json};

use super::answer::Accept;
use super::calls::read_authenticated;
use super::clients;
use super::lowstate::{Action, Lowstate};
use crate::http::caller::Caller;
use crate::http::error::HttpError;
use crate::http::state::Http;

pub(super) async fn list(
    State(http): State<Http>,
    caller: Caller,
    id: Option<Path<String>>,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let accept = Accept::of(&headers)?;
    let lowstate = Lowstate::of(match id {
        Some(Path(id)) => json!({"fun": "key.finger", "match": id}),
        None => json!({"fun": "key.list_all"}),
    });
    Ok(accept.respond(&json!({"return": wheel(&http, caller.session.principal, lowstate).await?})))
}

/// Answers with a tar archive of the files for the minion's `pki_dir`.
pub(super) async fn generate(
    State(http): State<Http>,
    parts: Parts,
    body: Bytes,
) -> Result<Response, HttpError> {
    let first = read_authenticated(&http, &parts, body).await?.into_iter().next();
    let ((principal, _), mut lowstate) =
        first.ok_or_else(|| HttpError::usage("the list is empty"))?;
    let id: Option<String> = lowstate.take("mid", "text")?.or(lowstate.take("id_", "text")?);
    let id = id.ok_or_else(|| HttpError::usage("`mid` is missing"))?;
    lowstate.set("fun", "key.gen_accept");
    lowstate.set("id_", id.as_str());
    let keys = wheel(&http, principal, lowstate).await?;
    let (Some(public), Some(secret)) = (keys["pub"].as_str(), keys["priv"].as_str()) else {
        return Err(HttpError::usage(format!("{id} has a key already; force=true replaces it")));
    };
    let archive = archive(&[("minion.pub", public, 0o644), ("minion.pem", secret, 0o600)]);
    let name = id.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
    let headers = [
        (header::CONTENT_TYPE, "application/x-tar".to_owned()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"saltkeys-{name}.tar\"")),
    ];
    Ok((headers, archive.map_err(anyhow::Error::from)?).into_response())
}

async fn wheel(
    http: &Http,
    principal: Principal,
    mut lowstate: Lowstate,
) -> Result<Value, HttpError> {
    lowstate.set("client", "wheel");
    let Action::Wheel { call, .. } = lowstate.into_action(&http.settings)? else {
        unreachable!("its client is the wheel")
    };
    let mut data = clients::wheel(&http.client, principal, call).await?["data"].take();
    match data["success"] == true {
        true => Ok(data["return"].take()),
        false => Err(HttpError::usage(data["return"].as_str().unwrap_or("the call failed"))),
    }
}

fn archive(files: &[(&str, &str, u32)]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(name, text, mode) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(text.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(Timestamp::now().0 / 1_000_000);
        archive.append_data(&mut header, name, text.as_bytes())?;
    }
    archive.into_inner()
}
