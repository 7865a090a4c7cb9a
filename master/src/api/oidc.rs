//! Signing in through an OpenID Connect provider's own pages.

use std::net::IpAddr;

use brine_access::Via;
use brine_signin::{Callback, Redirect};

use super::Session;
use super::client::{ApiError, Client};

impl Client {
    /// Where the provider sends browsers back to. `None` if they cannot sign in with it.
    pub(crate) fn oidc_callback_url(&self) -> Option<String> {
        self.master.authenticator.callback_url()
    }

    pub(crate) async fn start_oidc(&self, from: IpAddr) -> Result<Redirect, ApiError> {
        let started = self.master.authenticator.start_browser_flow(from).await;
        started.map_err(|refusal| self.refuse_sign_in("", &refusal, Via::Http, from))
    }

    /// Returns a new session and its token.
    pub(crate) async fn finish_oidc(
        &self,
        callback: Callback,
        from: IpAddr,
    ) -> Result<(String, Session), ApiError> {
        let finished = self.master.authenticator.finish_browser_flow(callback, from).await;
        let identity =
            finished.map_err(|refusal| self.refuse_sign_in("", &refusal, Via::Http, from))?;
        self.open_session("oidc", identity, None, Via::Http, from).await
    }
}
