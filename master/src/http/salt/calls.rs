//! The routes that make calls: `/`, `/run`, `/minions` and `/jobs`.

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use brine_access::{Principal, Via};
use brine_wire::value::{Value, json};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_all};
use tokio::sync::Semaphore;

use super::answer::Accept;
use super::clients;
use super::lowstate::Lowstate;
use crate::api::Session;
use crate::http::caller::{self, Address, Caller};
use crate::http::error::HttpError;
use crate::http::state::Http;
use crate::http::uploads::SMALL_BYTES;

/// Who makes a call. There is no session if the call came with a password.
type Sender = (Principal, Option<Session>);

pub(super) async fn call(
    State(http): State<Http>,
    caller: Caller,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, HttpError> {
    let lowstates = Lowstate::read_all(&headers, body).await?;
    answer(http, &headers, sent_by(&caller, lowstates), false).await
}

/// Each lowstate has its own credentials.
pub(super) async fn run(
    State(http): State<Http>,
    parts: Parts,
    body: Bytes,
) -> Result<Response, HttpError> {
    let calls = read_authenticated(&http, &parts, body).await?;
    if calls.is_empty() {
        Caller::required(&parts, &http).await?;
    }
    answer(http, &parts.headers, calls, false).await
}

pub(super) async fn minions(
    State(http): State<Http>,
    caller: Caller,
    id: Option<Path<String>>,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let target = id.map_or("*".into(), |Path(id)| id);
    let lowstate = Lowstate::of(json!({"client": "local", "tgt": target, "fun": "grains.items"}));
    answer(http, &headers, sent_by(&caller, vec![lowstate]), false).await
}

pub(super) async fn start_jobs(
    State(http): State<Http>,
    caller: Caller,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, HttpError> {
    let mut lowstates = Lowstate::read_all(&headers, body).await?;
    lowstates.iter_mut().for_each(|lowstate| lowstate.set("client", "local_async"));
    let response = answer(http, &headers, sent_by(&caller, lowstates), true).await?;
    Ok((StatusCode::ACCEPTED, response).into_response())
}

pub(super) async fn jobs(
    State(http): State<Http>,
    caller: Caller,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let lowstate = Lowstate::of(json!({"client": "runner", "fun": "jobs.list_jobs"}));
    answer(http, &headers, sent_by(&caller, vec![lowstate]), false).await
}

/// The returns are looked up apart, since `jobs.list_job` leaves out those of a large job.
pub(super) async fn job(
    State(http): State<Http>,
    caller: Caller,
    Path(jid): Path<String>,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let mut actions = Vec::new();
    for (key, function) in [("info", "jobs.list_job"), ("return", "jobs.lookup_jid")] {
        let lowstate = Lowstate::of(json!({"client": "runner", "fun": function, "jid": jid}));
        actions.push((key, lowstate.into_action(&http.settings)?));
    }
    let (accept, ended) = (Accept::of(&headers)?, http.client.ended(&caller.session).boxed());
    let answer = accept.stream(ended, move |mut out| {
        Box::pin(async move {
            out.open_map();
            for (key, action) in actions {
                out.key(key).open_list();
                clients::run(&http.client, caller.session.principal.clone(), action, &mut out)
                    .await?;
                out.close();
            }
            Ok(out)
        })
    });
    answer.await
}

/// Reads lowstates that may carry their own credentials, and authenticates each.
pub(super) async fn read_authenticated(
    http: &Http,
    parts: &Parts,
    body: Bytes,
) -> Result<Vec<(Sender, Lowstate)>, HttpError> {
    // A parsed body is many times its size, and a stranger's is held while its password is checked.
    static LARGE_BODIES: Semaphore = Semaphore::const_new(2);
    let _permit = match body.len() > SMALL_BYTES {
        true => LARGE_BODIES.acquire().await.ok(),
        false => None,
    };
    let mut calls = Vec::new();
    for mut lowstate in Lowstate::read_all(&parts.headers, body).await? {
        calls.push((authenticate(http, parts, &mut lowstate).await?, lowstate));
    }
    Ok(calls)
}

/// Authenticates a lowstate by its token or its password, or else by the request's token.
async fn authenticate(
    http: &Http,
    parts: &Parts,
    lowstate: &mut Lowstate,
) -> Result<Sender, HttpError> {
    let caller = match (lowstate.take::<String>("token", "text")?, lowstate.take_credentials()?) {
        (Some(token), _) => Caller::with_token(&token, parts, http).await?,
        (None, None) => Caller::required(parts, http).await?,
        (None, Some(credentials)) => {
            let checked = http.client.check_password(credentials, Via::Http, Address::of(parts).0);
            let principal = checked.await.map_err(HttpError::of_credentials)?;
            return caller::protect(parts, &principal).map(|()| (principal, None));
        }
    };
    Ok((caller.session.principal.clone(), Some(caller.session)))
}

fn sent_by(caller: &Caller, lowstates: Vec<Lowstate>) -> Vec<(Sender, Lowstate)> {
    let sender = (caller.session.principal.clone(), Some(caller.session.clone()));
    lowstates.into_iter().map(|lowstate| (sender.clone(), lowstate)).collect()
}

/// Makes the calls in order, if all are well formed. The first that is refused ends the request.
async fn answer(
    http: Http,
    headers: &HeaderMap,
    calls: Vec<(Sender, Lowstate)>,
    links_to_jobs: bool,
) -> Result<Response, HttpError> {
    let (accept, mut actions, mut endings) = (Accept::of(headers)?, Vec::new(), Vec::new());
    for ((principal, session), lowstate) in calls {
        actions.push((principal, lowstate.into_action(&http.settings)?));
        endings.extend(session.map(|session| http.client.ended(&session).boxed()));
    }
    let ended = first_of(endings);
    let answer = accept.stream(ended, move |mut out| {
        Box::pin(async move {
            let mut links = Vec::<Value>::new();
            out.open_map().key("return").open_list();
            for (principal, action) in actions {
                let jid = clients::run(&http.client, principal, action, &mut out).await?;
                links.extend(jid.map(|jid| json!({"href": format!("/jobs/{jid}")})));
            }
            if links_to_jobs {
                out.close().key("_links").value(&json!({"jobs": links}));
            }
            Ok(out)
        })
    });
    answer.await
}

fn first_of(mut endings: Vec<BoxFuture<'static, ()>>) -> BoxFuture<'static, ()> {
    endings.push(Box::pin(std::future::pending()));
    select_all(endings).map(|_| ()).boxed()
}
