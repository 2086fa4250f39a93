package observe

import "testing"

func TestAModuleWithNoDotIsNotStandard(t *testing.T) {
	defer func(built func() []string) { listModules = built }(listModules)
	listModules = func() []string { return []string{"run"} }
	for function, expected := range map[string]bool{
		"runtime.goexit": true, "net/http.(*conn).serve": true,
		"main.main": false, "example.com/a.F": false, "run/solver.Step": false, "run.Step": false, "run_test.TestStep": false,
	} {
		if got := isStandard(function); got != expected {
			t.Errorf("isStandard(%q) is %t", function, got)
		}
	}
}
