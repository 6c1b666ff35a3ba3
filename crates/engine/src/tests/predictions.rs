//! The scheduler against each card's roofline. These are predictions, and the same on every run.

use crate::roofline::{Card, Policy, Rounds, for_the_report, predict};

#[test]
fn the_h200s_recorded_kernel_rates_give_that_runs_latencies() {
    for (clients, measured) in [(1, 0.377), (8, 1.085), (32, 3.550)] {
        let predicted =
            predict(Card::H200_AT_47FA955, Policy::WholePrompts, Rounds::FirstThree, clients).unwrap().mean_latency;
        assert!((predicted / measured - 1.0).abs() < 0.15, "{clients} clients: {predicted}");
    }
}

#[test]
fn spreading_and_drafts_slow_no_card_at_any_load() {
    for card in Card::ALL {
        for clients in [1, 3, 8, 16] {
            let [whole, spread, drafts] = [Policy::WholePrompts, Policy::Spread, Policy::Drafts]
                .map(|policy| predict(card, policy, Rounds::Settled, clients).unwrap().mean_latency);
            assert!(
                spread < 1.01 * whole && drafts < 1.01 * spread,
                "{} with {clients}: {whole} {spread} {drafts}",
                card.name
            );
        }
    }
}

#[test]
fn a_saturated_card_does_no_work_for_the_drafter() {
    let rows = |clients| predict(Card::ALL[0], Policy::Drafts, Rounds::FirstThree, clients).unwrap().drafter_rows;
    assert!(rows(1) > 1024.0);
    // What is left comes as the last requests drain.
    assert!(rows(64) < 0.02 * rows(1), "{}", rows(64));
}

#[test]
fn the_reports_predictions_are_todays() {
    let remedy = "run cargo bench -q -p mkml-engine --bench roofline -- --csv > benches/predicted.csv";
    assert_eq!(include_str!("../../../../benches/predicted.csv"), for_the_report().unwrap(), "{remedy}");
}
