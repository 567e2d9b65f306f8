from calls import check_calls, check_gangs


def test_functions_run_in_pods(oarlock, lab):
    check_calls(oarlock, runtime="prod")


def test_a_function_runs_as_a_gang_of_pods(lab):
    check_gangs(runtime="prod")
