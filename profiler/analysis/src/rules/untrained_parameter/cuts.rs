//! Where a result that needs a gradient leaves the autograd graph, and is still used.

use dltop_trace::{OpFlags, Phase, StackId, TensorFlags};

use crate::graph::{Graph, Node, UseFlags};

#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub stack: StackId,
    /// Whether its values go on, within the framework, to something that is differentiated.
    pub reaches_a_loss: bool,
}

/// For each node that needs a gradient and got none, the cut that explains it. A result that nothing
/// uses has none.
pub(super) fn of(graph: &Graph) -> Vec<Option<Cut>> {
    let count = graph.nodes.len();
    // `Some` if a node's values are used, with whether they reach a loss.
    let mut uses: Vec<Option<bool>> = vec![None; count];
    let mut cuts: Vec<Option<Cut>> = vec![None; count];
    for (position, node) in
        graph.nodes.iter().enumerate().rev().filter(|(_, it)| it.phase == Phase::Forward)
    {
        if node.uses.contains(UseFlags::DIFFERENTIATED) {
            uses[position] = Some(true);
            continue;
        }
        let is_read = node.uses.intersects(UseFlags::ESCAPED | UseFlags::READ_OUTSIDE)
            || node.flags.contains(OpFlags::HOST_READ);
        let readers =
            || graph.readers(position).filter_map(|(at, edge)| Some((at, edge, uses[at]?)));
        let own_use = readers().map(|(.., reaches)| reaches).chain(is_read.then_some(false)).max();
        let at_readers = readers().filter_map(|(at, edge, reaches_a_loss)| {
            let reader: &Node = &graph.nodes[at];
            let is_attached = edge.flags.contains(TensorFlags::REQUIRES_GRAD);
            let stack = node.detached_at.filter(|_| !is_attached).or(reader.stack)?;
            if is_attached && reader.needs_gradient() {
                cuts[at]
            } else {
                Some(Cut { stack, reaches_a_loss })
            }
        });
        let outside =
            node.detached_at.filter(|_| is_read).map(|stack| Cut { stack, reaches_a_loss: false });
        cuts[position] = at_readers
            .chain(outside)
            .filter(|_| node.needs_gradient())
            .max_by_key(|cut| cut.reaches_a_loss);
        uses[position] = own_use;
    }
    cuts
}
