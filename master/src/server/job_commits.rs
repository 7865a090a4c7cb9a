//! Serves files and pillar from a job's commits, to a minion that is running the job.

use brine_transport::Responder;
use brine_wire::minion::files::OpenJobFiles;
use brine_wire::minion::pillar::{CompileJobPillar, PillarOf};
use brine_wire::{Epoch, MinionId};

use super::resource_pillar;
use crate::api::Master;

pub(super) fn serve_files(
    (minion, epoch): (&MinionId, Epoch),
    OpenJobFiles { part }: OpenJobFiles,
    responder: Responder,
    master: &Master,
) {
    let (minion, jobs, files) = (minion.clone(), master.jobs.clone(), master.files.clone());
    let nodegroups = master.nodegroups.get();
    let open = async move {
        let commits = jobs.commits_of(part, (minion, epoch)).await?;
        files.at(&commits).await?.open(&nodegroups).await
    };
    tokio::spawn(async move { responder.finish::<OpenJobFiles>(open.await) });
}

pub(super) fn serve_pillar(
    (minion, epoch): (&MinionId, Epoch),
    CompileJobPillar { part, subject }: CompileJobPillar,
    responder: Responder,
    master: &Master,
) {
    let (minion, jobs, pillars) = (minion.clone(), master.jobs.clone(), master.pillars.clone());
    let resolver = master.resolver.clone();
    let compile = async move {
        let pillars = pillars.at(&jobs.commits_of(part, (minion.clone(), epoch)).await?).await?;
        match subject {
            PillarOf::Minion(request) => pillars.for_minion(minion, epoch, request).await,
            PillarOf::Resource(request) => {
                resource_pillar::compile(minion, request, resolver, &pillars).await
            }
        }
    };
    tokio::spawn(async move { responder.finish::<CompileJobPillar>(compile.await) });
}
