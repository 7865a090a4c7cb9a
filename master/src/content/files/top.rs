//! Reads which resources the top files of states could select.

use std::sync::Arc;

use anyhow::Result;
use brine_matchers::Nodegroups;
use brine_sls::top_resources::TopTargets;
use brine_sls::tree::Layers;

use super::Files;

impl Files {
    /// The targets of every environment. One that cannot be read selects no resource: the minions'
    /// own runs report its error.
    pub(crate) async fn top_targets(&self, nodegroups: Arc<Nodegroups>) -> Result<TopTargets> {
        let (mut all, top) = (TopTargets::default(), self.0.settings.tree.top_path()?);
        for environment in self.environments(None).await.unwrap_or_default() {
            let (top, nodegroups) = (top.clone(), nodegroups.clone());
            let read = move |tree: &Layers| TopTargets::read(tree, &top, &nodegroups);
            all.extend(self.with_tree(environment, None, read).await.unwrap_or_default());
        }
        Ok(all)
    }
}
