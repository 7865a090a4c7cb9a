//! Says who each client of the Unix socket is, and passes its request to [`api::handle`].

use std::sync::Arc;

use anyhow::Result;
use brine_access::{Origin, Principal, Via, Who};
use brine_runtime::accounts;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::{Peer, Server};
use brine_runtime::terminal::sanitize;
use nix::unistd::{Uid, User};

use crate::api::{self, Master};

pub(super) async fn serve(socket: Server, master: Master) {
    let shared = Arc::new((master, accounts::user_name(Uid::effective())));
    let handle = move |peer: Peer, request, sink| {
        let shared = shared.clone();
        async move {
            let (master, own_name) = &*shared;
            let from = Origin::Uid(peer.uid.as_raw());
            let limits_sudo = master.policy.get().limits_sudo();
            let who = identify(peer, own_name, limits_sudo).await?;
            api::handle(master, Principal::new(who, Via::Socket, from), request, sink).await
        }
    };
    socket.serve_with_peer(handle).await;
}

async fn identify(peer: Peer, own_name: &str, limits_sudo: bool) -> Result<Who> {
    let Peer { uid, is_owner, sudo_user } = peer;
    match sudo_user {
        _ if !is_owner => {
            blocking(move || local(accounts::user_by_id(uid)?, uid.to_string())).await
        }
        Some(name) if limits_sudo && name != "root" && name != own_name => {
            blocking(move || local(accounts::user(&name)?, name)).await
        }
        // As Salt records it.
        Some(name) => Ok(Who::Owner { name: format!("sudo_{}", sanitize(&name)) }),
        None => Ok(Who::Owner { name: if uid.is_root() { "root" } else { own_name }.into() }),
    }
}

/// A user who has no account is known as `fallback`, and has no groups.
fn local(account: Option<User>, fallback: String) -> Result<Who> {
    Ok(match account {
        Some(user) => Who::Local { groups: accounts::group_names(&user)?, name: user.name },
        None => Who::Local { name: fallback, groups: Vec::new() },
    })
}
