//! Ranks instructions so that a diverged warp reconverges as early as it can, whatever the order of the text.
//!
//! The order is topological but for back edges, and keeps each loop in one piece. A warp runs its lowest-ranked
//! path, so the lanes that are ahead wait where the others will pass.

use super::Instruction;
use crate::isa::Action;

pub(crate) struct Order {
    /// For each instruction its rank, and the rank that follows the loop that it heads.
    ranks: Vec<[u32; 2]>,
}

fn successors(pc: usize, instruction: &Instruction) -> Vec<usize> {
    let (mut next, falls_through) = match &instruction.action {
        Action::Branch(target) => (vec![*target as usize], false),
        Action::BranchTable(_, targets) => (targets.iter().map(|target| *target as usize).collect(), false),
        Action::Exit => (vec![], false),
        _ => (vec![], true),
    };
    next.extend((falls_through || instruction.guard.is_some()).then_some(pc + 1));
    next
}

/// Each instruction's position in reverse postorder; 0 if it cannot be reached.
fn positions(edges: &[Vec<usize>]) -> Vec<usize> {
    let (mut position, mut visited) = (vec![0; edges.len()], vec![false; edges.len()]);
    let (mut stack, mut free) = (vec![(0, edges[0].iter())], edges.len());
    visited[0] = true;
    while let Some((pc, rest)) = stack.last_mut() {
        if let Some(&next) = rest.find(|next| !visited[**next]) {
            visited[next] = true;
            stack.push((next, edges[next].iter()));
        } else {
            position[*pc] = free;
            free -= 1;
            stack.pop();
        }
    }
    position
}

impl Order {
    pub(super) fn new(instructions: &[Instruction]) -> Self {
        let edges: Vec<_> = instructions.iter().enumerate().map(|(pc, it)| successors(pc, it)).collect();
        let position = positions(&edges);
        let mut predecessors = vec![vec![]; edges.len()];
        for (pc, targets) in edges.iter().enumerate() {
            targets.iter().for_each(|target| predecessors[*target].push(pc));
        }
        // An instruction's key lists the heads of the loops around it, outermost first, and then itself.
        let mut keys = vec![vec![]; edges.len()];
        let mut pcs: Vec<_> = (0..edges.len()).collect();
        pcs.sort_by_key(|pc| position[*pc]);
        for &head in &pcs {
            keys[head].push(position[head]);
            let mut body = predecessors[head].clone();
            while let Some(pc) = body.pop() {
                if position[pc] > position[head] && keys[pc].last() != Some(&position[head]) {
                    keys[pc].push(position[head]);
                    body.extend(&predecessors[pc]);
                }
            }
        }
        pcs.sort_by_key(|pc| &keys[*pc]);
        let mut ranks = vec![[0; 2]; edges.len()];
        for (at, &pc) in pcs.iter().enumerate() {
            let last = at + pcs[at + 1..].iter().take_while(|inner| keys[**inner].starts_with(&keys[pc])).count();
            // Of loops that end together, the inner goes round first.
            ranks[pc] = [at << 8, last << 8 | 255usize.saturating_sub(keys[pc].len())].map(|rank| rank as u32);
        }
        Self { ranks }
    }

    /// The rank of lanes that step from one instruction to another. Those that go round a loop wait at its end.
    pub fn rank(&self, from: u32, to: u32) -> u32 {
        let [rank, after_loop] = self.ranks[to as usize];
        if rank > self.ranks[from as usize][0] { rank } else { after_loop }
    }
}
