//! Making a link between two masters: a sign-on, then a proof of the secret in each direction.
//!
//! The side that dials proves first, so a stranger who connects is given nothing to guess against.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_common::transport::{self, Address, Connection, Incoming, Remote, Session};
use brine_wire::MasterIdentity;
use brine_wire::peer_link::{Proof, Side, ToFollower, ToPeer};
use tokio::time::timeout;

use super::Links;

const PROOF_LIMIT: Duration = Duration::from_secs(10);

pub(super) type Following = Session<ToPeer, ToFollower>;
pub(super) type Followed = Session<ToFollower, ToPeer>;

impl Links {
    /// `None` if the address leads to this master itself.
    pub(super) async fn dial(
        &self,
        address: &Address,
    ) -> Result<Option<(MasterIdentity, Following)>> {
        let connection = transport::dial(address).await?;
        let (remote, session): (Remote<MasterIdentity>, Following) =
            self.credentials.call(connection, |_| Ok(())).await?;
        if remote.who == self.cluster.identity {
            return Ok(None);
        }
        self.check(&remote.who)?;
        let proof =
            timeout(PROOF_LIMIT, session.sender.call(self.proof(&remote, Side::Follower))).await;
        let proof = proof.context("it did not answer in time")??;
        ensure!(proof == self.proof(&remote, Side::Followed), "it has another cluster_secret");
        Ok(Some((remote.who, session)))
    }

    pub(super) async fn answer(&self, connection: Connection) -> Result<Followed> {
        let (remote, mut session): (Remote<MasterIdentity>, Followed) =
            self.credentials.answer(connection).await?;
        let Incoming { message: ToPeer::Prove(proof), responder } =
            timeout(PROOF_LIMIT, session.receive()).await??
        else {
            bail!("it asked for something before it proved the secret");
        };
        let verdict = if proof == self.proof(&remote, Side::Follower) {
            self.check(&remote.who)
        } else {
            Err(anyhow::anyhow!("it has another cluster_secret"))
        };
        if let Err(why) = verdict {
            responder.fail(&why);
            // The caller closes the link once it has read why.
            let _ = timeout(PROOF_LIMIT, session.receive()).await;
            return Err(why.context(format!(
                "master {} at {} is refused",
                remote.who.member, remote.address
            )));
        }
        session.sender.admit();
        responder.reply::<Proof>(&self.proof(&remote, Side::Followed));
        Ok(session)
    }

    fn check(&self, peer: &MasterIdentity) -> Result<()> {
        let own = &self.cluster.identity;
        let name = peer.cluster.as_ref().map_or("none", |id| id.as_str());
        ensure!(peer.cluster == own.cluster, "it has another cluster_id: {name}");
        ensure!(
            peer.member != own.member,
            "it has this master's id, {}; give each its own",
            own.member
        );
        Ok(())
    }

    fn proof(&self, remote: &Remote<MasterIdentity>, side: Side) -> Proof {
        Proof::new(self.secret.expose(), &remote.transcript, side)
    }
}
