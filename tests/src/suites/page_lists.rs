//! Page lists in CSR form, through each way of loading keys and of ordering tiles.

use fmha::Operand::{LastPageLens, Out, PageOffsets};
use fmha::{Format, Keys, Mask};

use super::hostile::run_spoiled;
use crate::harness::{Case, Outcome, Suite, Target, ensure};

pub fn register(suite: &mut Suite) {
    let (decodes, mixed) = ([(1, 900), (1, 0), (1, 64), (1, 301)], [(150, 200), (0, 9), (1, 128), (3, 0)]);
    let mla = |heads| Case::paged(&decodes, heads, 576, 32).kv_heads(1).with(|problem| problem.k_as_v(true));
    for (name, case) in [
        ("decode", Case::paged(&decodes, 8, 128, 16).kv_heads(2)),
        ("fp8", Case::paged(&decodes, 4, 128, 64).kv_heads(1).with(|problem| problem.format(Format::Fp8))),
        ("mixed", Case::paged(&mixed, 2, 64, 24).mask(Mask::Causal)),
        ("window_over_small_pages", Case::paged(&mixed, 2, 128, 1).mask(Mask::Window(40))),
        ("mla", mla(16).with(|problem| problem.q_rope(true).k_rope(true))),
        ("mla_128_heads", mla(128)),
    ] {
        let lists = case.clone().page_lists(false);
        suite.case(name, lists.clone());
        suite.test(&format!("{name}_with_senseless_values"), move |target| {
            let (plan, image) = (target.plan(&lists)?, lists.image()?);
            (0..target.sized(40, 2)).try_for_each(|seed| run_spoiled(target, &lists, &plan, image.clone(), seed))
        });
        suite.case(&format!("{name}_with_kv_lens"), case.page_lists(true));
    }
    suite.case("no_entries", Case::paged(&[(1, 0); 2], 1, 64, 16).with(|problem| problem.page_indices(0)));
    suite.test("values_are_clamped", clamped);
}

/// An offset past the entries, a list past `max_pages` and a length past its page count as the limit.
fn clamped(target: &Target) -> Outcome {
    let mut case = Case::paged(&[(1, 16), (1, 32)], 1, 64, 16).page_lists(false);
    case.problem.keys = Keys::Paged { pages: 5, page_size: 16, max_pages: 2 };
    let (plan, mut image) = (target.plan(&case)?, case.image()?);
    let due = target.run(&case, &plan, &image)?.bits(Out);
    image.set_ints(PageOffsets, &[2], &[i32::MAX]);
    image.set_ints(LastPageLens, &[], &[17, i32::MAX]);
    ensure!(target.run(&case, &plan, &image)?.bits(Out) == due, "values past their limits changed the result");
    Ok(())
}
