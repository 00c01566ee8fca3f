//! The value of `PMI_process_mapping`, which says which ranks share a host.

/// The ranks on the host of `rank`, in a job of `size`, unless `mapping` is malformed.
///
/// It reads like `(vector,(0,2,4),(2,1,3))`: from host 0, 2 hosts of 4 ranks each, and then from
/// host 2, 1 host of 3. The pattern repeats until every rank has a host.
pub(super) fn host_ranks(mapping: &str, rank: usize, size: usize) -> Option<Vec<usize>> {
    let words = mapping.strip_prefix("(vector,")?.split(['(', ',', ')']);
    let numbers = words.filter(|word| !word.is_empty()).map(|word| word.parse::<u32>().ok());
    let numbers: Vec<u32> = numbers.collect::<Option<_>>()?;
    let (blocks, []) = numbers.as_chunks::<3>() else { return None };
    blocks.iter().all(|&[_, hosts, ranks]| hosts != 0 && ranks != 0).then_some(())?;
    let hosts = blocks.iter().cycle().flat_map(|&[first, hosts, ranks]| {
        let each = move |host| std::iter::repeat_n(u64::from(first) + host, ranks as usize);
        (0..hosts.into()).flat_map(each)
    });
    let own = hosts.clone().nth(rank)?;
    Some((0..size).zip(hosts).filter(|&(_, host)| host == own).map(|(rank, _)| rank).collect())
}

#[cfg(test)]
mod tests {
    use super::host_ranks;

    #[test]
    fn ranks_go_to_hosts_in_blocks_that_repeat() {
        assert_eq!(host_ranks("(vector,(0,2,4),(2,1,3))", 9, 11).unwrap(), [8, 9, 10]);
        assert_eq!(host_ranks("(vector,(0,3,1))", 4, 8).unwrap(), [1, 4, 7]);
        assert_eq!(host_ranks("(vector,(0,1,1))", 0, 3).unwrap(), [0, 1, 2]);
    }

    #[test]
    fn a_malformed_mapping_says_nothing() {
        for mapping in ["", "(vector,)", "(vector,(0,2))", "(vector,(0,0,4))", "(vector,(0,-1,4))"]
        {
            assert_eq!(host_ranks(mapping, 0, 4), None, "{mapping}");
        }
    }
}
