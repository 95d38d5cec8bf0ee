package lora

import "testing"

func TestOlderPathsLeadOnlyToModulesThatHaveMoved(t *testing.T) {
	paths := Usage{Updates: map[string]Update{
		"net." + Root + "model.language_model.layers.0.q.lora_B.default.weight": {},
		Root + "lm_head.lora_B.default.weight":                                  {Base: "embed_out.weight"},
		Root + "first.lora_B.default.weight":                                    {Base: "second.weight"},
		Root + "second.lora_B.default.weight":                                   {Base: "second.weight"},
	}}.OlderPaths()
	for given, want := range map[string]string{
		"language_model.model.layers.0.q": "model.language_model.layers.0.q",
		"language_model.model.layers.1.q": "language_model.model.layers.1.q",
		"embed_out":                       "lm_head",
		"second":                          "second",
	} {
		if got := paths.Current(Root + given + ".lora_A.weight"); got != Root+want+".lora_A.weight" {
			t.Errorf("%s: got %s", given, got)
		}
	}
}
