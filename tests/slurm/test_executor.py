from calls import check_calls, check_gangs


def test_functions_run_on_slurm(oarlock, lab):
    check_calls(oarlock)


def test_a_function_runs_as_a_gang_of_nodes(lab):
    check_gangs()
