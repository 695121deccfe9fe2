//! Types, reductions, special values and reproducibility.

use std::ops::{Add, Div, Mul};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringwright_runtime::{Algorithm, Call, Config, F8E4M3, F8E5M2, Op, Transport, bf16, f16};
use ringwright_types::operation::Collective;

use crate::collectives::Case;
use crate::fixture::{Fixture, Member, config};
use crate::reference::{Sample, same_bits};

/// Settings for each way of reducing, and whether it folds in rank order.
fn ways() -> [(Config, bool); 3] {
    [
        (config(|_| {}), true),
        (config(|config| config.transport = Transport::Staged), true),
        (config(|config| config.algorithm = Some(Algorithm::Ring)), false),
    ]
}

pub fn every_type_and_reduction(fixture: &Fixture) {
    fn of_type<T: Sample>(member: &Member, exact: bool) -> Vec<u8> {
        let mut results = Vec::new();
        for (seed, op) in
            (0..).zip([Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg, Op::PreMulSum(T::zeroed())])
        {
            // One count that fits in packets, and one that does not.
            for count in [37, if member.ranks == 2 { 50_001 } else { 33_001 } / size_of::<T>()] {
                let case = Case {
                    op,
                    exact,
                    unaligned: seed % 3 == 2,
                    ..Case::new(Collective::AllReduce, count, seed)
                };
                results.extend_from_slice(bytemuck::cast_slice(&case.run(member)));
            }
            for collective in [Collective::ReduceScatter, Collective::Reduce] {
                Case { op, exact, ..Case::new(collective, 101, seed) }.run(member);
            }
        }
        results
    }
    let types = [
        of_type::<i8>,
        of_type::<u8>,
        of_type::<i32>,
        of_type::<u32>,
        of_type::<i64>,
        of_type::<u64>,
        of_type::<f16>,
        of_type::<bf16>,
        of_type::<f32>,
        of_type::<f64>,
        of_type::<F8E4M3>,
        of_type::<F8E5M2>,
    ];
    for (config, exact) in ways() {
        fixture.assert_all_equal(
            &fixture.run(&config, |member| types.map(|run| run(&member, exact)).concat()),
        );
    }
}

/// Reduces `first` on rank 0, `second` on rank 1 and `others` elsewhere, at a small and a large size.
fn expect<T: Sample>(member: &Member, op: Op<T>, [first, second, others]: [T; 3], want: T) {
    let own = [first, second, others][member.rank.min(2) as usize];
    for len in [3, 50_001 / size_of::<T>()] {
        let buffer = member.device.upload(&vec![own; len]).unwrap();
        member.settle();
        member
            .communicator
            .enqueue(&member.stream, Call::all_reduce(&buffer, &buffer, op))
            .unwrap();
        let got = buffer.to_vec().unwrap();
        assert!(
            same_bits(&got, &vec![want; len]),
            "{op:?} of {first:?} and {second:?} is {:?}, not {want:?}",
            got[0]
        );
    }
}

pub fn special_values(fixture: &Fixture) {
    const INFINITY: f64 = f64::INFINITY;
    fn float<T: Sample>(member: &Member, largest: f64, saturates: bool, has_infinity: bool) {
        let expect =
            |op, inputs: [f64; 3], want| expect(member, op, inputs.map(T::of), T::of(want));
        // A NaN with a sign and a payload comes out as the one canonical NaN.
        let odd_nan: T = bytemuck::pod_read_unaligned(&[0xff; 8][..size_of::<T>()]);
        for op in [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg] {
            self::expect(member, op, [T::of(1.0), odd_nan, T::of(1.0)], T::of(f64::NAN));
        }
        expect(Op::Min, [0.0, -0.0, 0.0], -0.0);
        expect(Op::Max, [-0.0, 0.0, -0.0], 0.0);
        expect(Op::Sum, [largest, largest, 0.0], if saturates { largest } else { INFINITY });
        expect(Op::Sum, [-largest, -largest, 0.0], if saturates { -largest } else { -INFINITY });
        if has_infinity {
            expect(Op::Sum, [INFINITY, 1.0, 1.0], INFINITY);
            expect(Op::Sum, [INFINITY, -INFINITY, 1.0], f64::NAN);
            expect(Op::Prod, [INFINITY, 0.0, 1.0], f64::NAN);
            expect(Op::Min, [INFINITY, -INFINITY, 1.0], -INFINITY);
        }
    }
    for (config, _) in ways() {
        fixture.run(&config, |member| {
            float::<f64>(&member, f64::MAX, false, true);
            float::<f32>(&member, f32::MAX.into(), false, true);
            float::<f16>(&member, 65_504.0, false, true);
            float::<bf16>(&member, bf16::MAX.into(), false, true);
            float::<F8E5M2>(&member, 57_344.0, true, true);
            float::<F8E4M3>(&member, 448.0, true, false);
            // The sum is out of range, but the mean is not.
            expect(&member, Op::Avg, [f16::of(32_768.0); 3], f16::of(32_768.0));
            expect(&member, Op::Avg, [F8E4M3::of(256.0); 3], F8E4M3::of(256.0));
            expect(&member, Op::Sum, [i32::MAX, 1, 0], i32::MIN);
            expect(&member, Op::Sum, [u64::MAX, 2, 0], 1);
            expect(&member, Op::Prod, [i8::MIN, -1, 1], i8::MIN);
            expect(&member, Op::Avg, [-1i64, 0, 0], 0);
            expect(&member, Op::Max, [u32::MAX, 1, 0], u32::MAX);
        });
    }
}

/// Subnormals, ties, cancellation and overflow, for devices that do some arithmetic in integers.
pub fn arbitrary_bits_round_as_on_the_processor(fixture: &Fixture) {
    const LEN: usize = 30_000;
    fn of_type<T: Sample + PartialEq + Add<Output = T> + Mul<Output = T> + Div<Output = T>>(
        member: &Member,
    ) {
        let mut random = Pcg64Mcg::seed_from_u64(7);
        let bits = 8 * size_of::<T>();
        let mut column = |at: usize| -> Vec<T> {
            // The ranks' values share some of their high bits, and end in some zeros.
            let common = random.random::<u64>() >> [0, 0, 9][at % 3];
            let each = |_| {
                let [shared, zeros] = [(); 2].map(|()| random.random_range(0..64));
                let word = (common ^ random.random::<u64>() >> shared) >> zeros << zeros;
                let signed = (word ^ random.random::<u64>() << 63) >> (64 - bits);
                bytemuck::pod_read_unaligned(&signed.to_le_bytes()[..bits / 8])
            };
            (0..member.ranks).map(each).collect()
        };
        let columns: Vec<_> = (0..LEN).map(&mut column).collect();
        let own: Vec<_> = columns.iter().map(|column| column[member.rank as usize]).collect();
        for op in [Op::Sum, Op::Prod, Op::Avg] {
            let buffer = member.device.upload(&own).unwrap();
            member.settle();
            member
                .communicator
                .enqueue(&member.stream, Call::all_reduce(&buffer, &buffer, op))
                .unwrap();
            for (got, column) in buffer.to_vec().unwrap().into_iter().zip(&columns) {
                let fold = if let Op::Prod = op { T::mul } else { T::add };
                let divisor = if let Op::Avg = op { member.ranks } else { 1 };
                let want = column.iter().copied().reduce(fold).unwrap() / T::of(divisor.into());
                let want = if want.eq(&want) { want } else { T::of(f64::NAN) };
                assert!(
                    same_bits(&[got], &[want]),
                    "{op:?} of {column:?} is {got:?}, not {want:?}"
                );
            }
        }
    }
    fixture.run(&config(|config| config.algorithm = Some(Algorithm::TwoShot)), |member| {
        of_type::<f32>(&member);
        of_type::<f64>(&member);
    });
}

pub fn the_same_bits_on_every_path_and_run(fixture: &Fixture) {
    for algorithm in
        [None, Some(Algorithm::Ring), Some(Algorithm::Tree), Some(Algorithm::HalvingDoubling)]
    {
        let changes: [&dyn Fn(&mut Config); 4] = [
            &|_| {},
            &|_| {},
            &|config| (config.transport, config.max_channels) = (Transport::Staged, Some(2)),
            &|config| {
                (config.transport, config.pool_bytes, config.budget) =
                    (Transport::Staged, 0, Some(u64::from(fixture.sharing()) * 150_000))
            },
        ];
        let results = changes.map(|change| {
            let mut config = config(change);
            config.algorithm = algorithm;
            fixture.run(&config, |member| {
                let case = |count| Case::<bf16> {
                    exact: false,
                    ..Case::new(Collective::AllReduce, count, 7)
                };
                bytemuck::cast_slice(
                    &[2001, 150_001].map(|count| case(count).run(&member)).concat(),
                )
                .to_vec()
            })
        });
        fixture.assert_all_equal(&results.concat());
    }
}

/// A handshake's tag is one byte, so these calls take it round more than twice. Their sizes vary,
/// which leaves parts of the LL buffers unused for more than a whole turn.
pub fn payloads_like_flags_while_counters_wrap(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let flags = |call: u64| [0, 1, 1 << 32, 1 << 32 | 1, call << 56, u64::MAX];
        let mut outputs = Vec::new();
        for call in 0..700 {
            let len = if call % 256 == 0 {
                1200
            } else if call % 101 == 0 {
                20_000
            } else {
                6
            };
            let payload: Vec<u64> =
                flags(call).into_iter().cycle().skip(call as usize).take(len).collect();
            let own = if u64::from(member.rank) == call % u64::from(member.ranks) {
                payload.clone()
            } else {
                vec![0; len]
            };
            outputs.push((member.device.upload(&own).unwrap(), payload));
        }
        member.settle();
        for (buffer, _) in &outputs {
            member
                .communicator
                .enqueue(&member.stream, Call::all_reduce(buffer, buffer, Op::Sum))
                .unwrap();
        }
        for (call, (buffer, payload)) in outputs.iter().enumerate() {
            assert!(buffer.to_vec().unwrap() == *payload, "call {call}");
        }
    });
}
