//! Starts a job without waiting for it, and lists its targets for the user who started it.

use brine_access::Principal;
use brine_runtime::daemon::blocking;
use brine_wire::minion::jobs::Jid;

use super::request::Request;
use super::{ApiError, Client, ErrorKind, Master};
use crate::jobs::{JobViewer, Progress, Results, TargetStatus};

pub(crate) struct StartedJob {
    pub(crate) jid: Jid,
    /// `None` once every target has been listed.
    results: Option<Results>,
}

impl Client {
    /// `request` is a [`Request::Job`] without a ticket.
    pub(crate) async fn start_job(
        &self,
        principal: Principal,
        request: Request,
    ) -> Result<StartedJob, ApiError> {
        let Master { resolver, jobs, .. } = &*self.master;
        let viewer = JobViewer::new(&principal, &self.rights(&principal)?, resolver, jobs);
        let Progress::Started(jid, _) = self.send(principal, request).only_item().await? else {
            return Err(ApiError::new(ErrorKind::Other, "the job's start was not reported"));
        };
        Ok(StartedJob { jid, results: Some(viewer.look_up(jid).await?.results) })
    }
}

impl StartedJob {
    /// The labels of some more targets, or `None` after the last.
    pub(crate) async fn next_targets(&mut self) -> Result<Option<Vec<String>>, ApiError> {
        let Some(mut results) = self.results.take() else { return Ok(None) };
        let (page, results) = blocking(move || (results.next_page(), results)).await;
        let page = page?;
        self.results = Some(results).filter(|results| !page.is_empty() && !results.is_complete());
        let run =
            page.into_iter().filter(|(_, status)| !matches!(status, TargetStatus::Skipped(_)));
        Ok(Some(run.map(|(label, _)| label).collect()))
    }
}
